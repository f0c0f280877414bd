name: kernel_builder
description: |
  Make a kernel take as few cycles as you can on a simulated VLIW machine with vector units.

  `kernel_builder.py` has a class `KernelBuilder`. After `build_kernel(10, 2047, 256, 16)`, which gives the tree's
  height, its nodes, the batch size and the rounds, its `instrs` is the program. The grader gets that list through
  `entry.py`, and runs it on 8 fresh random inputs. The score is the worst count of cycles. Building has 600 seconds,
  numpy and scipy. `python check.py` measures as the grader does, which has its own `machine.py` and `workload.py`.

  Work: a perfect binary tree is stored as an array. Each item of the batch has an index, at first 0, and a value.
  All values are random below 2^30. In each round, for each item, value = hash(value ^ tree[index]); then index =
  2 * index + (1 if value is even, else 2), or 0 if that is past the tree. `workload.py` has the hash.
  Only the final values in memory are checked.

  Memory has 2,566 words: rounds, nodes, batch size, height, and the addresses of the tree (7), the indices (2054)
  and the values (2310); then those three arrays.

  Machine: 32-bit words, and 1,536 scratch words that start at zero. A vector is 8 consecutive words. An instruction
  is a dict from engines to lists of slots, such as `{"alu": [("+", 2, 0, 1)], "load": [("const", 3, 99)]}`. It costs
  one cycle, unless it has no engine but `debug`, whose slots are ignored. All slots read before any writes, and of
  two writes to one place the one listed later wins. Operands are scratch addresses, except N, a literal.

  - alu, 12 slots: (op, dest, a, b), with op one of + - * // cdiv ^ & | << >> % < ==. cdiv rounds up.
  - valu, 6 slots: the same by lane; (vbroadcast, dest, src); (multiply_add, dest, a, b, c).
  - load, 2 slots: (load, dest, addr); (vload, dest, addr), with a scalar address; (const, dest, N);
    (load_offset, dest, addr, N), a load with N added to both dest and addr.
  - store, 2 slots: (store, addr, src); (vstore, addr, src).
  - flow, 1 slot: (select, dest, cond, a, b), which takes a where cond is not 0; vselect, by lane;
    (add_imm, dest, a, N); (halt,); (jump, N); (cond_jump, cond, N); (cond_jump_rel, cond, N), counted from the next
    instruction; (jump_indirect, addr); (coreid, dest), which gives 0; (pause,) and (trace_write, src), which do nothing.

  Results are modulo 2^32, and a shift of 32 or more gives 0. Running off the end halts. Division by zero, an address
  that is negative or out of range, too many slots, or more than 1,000,000 cycles makes the attempt invalid.
direction: minimize
requirements: [numpy, scipy]
references:
  Best human in two hours (about): 1790
  Claude Opus 4.5: 1363
  One CORAL agent: 1350
  CORAL: 1103
grader:
  use: kernel_builder
  timeout: 600
  own_timeout: 20m  # Eight runs of a million full instructions take minutes.
  show_output: true
limits:
  result: 64MB
