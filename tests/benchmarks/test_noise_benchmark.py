from benchmarks.noise import GAIN, NO_OP, edits_left, source


def test_an_interrupted_benchmark_carries_on_with_the_edits_that_are_left():
    done = [{"kind": kind} for kind in [NO_OP] * 17 + [GAIN]]
    assert list(edits_left(done, 20)) == [NO_OP] * 3 + [GAIN]


def test_a_gain_gives_the_same_answer_in_a_tenth_fewer_rounds():
    def answer_and_rounds(kind):
        module, rounds = {}, []
        exec(source(kind), module)
        mix = module["mix"]
        module["mix"] = lambda value, count: rounds.append(count) or mix(value, count)
        return module["checksum"](7, 1000), sum(rounds)

    answer, rounds = answer_and_rounds(NO_OP)
    assert (rounds, answer_and_rounds(GAIN)) == (1000, (answer, 900))
