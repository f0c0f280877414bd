name: openvaccine
description: |
  Predict how fast an mRNA molecule degrades at each of its positions.

  The training data is `train.jsonl` in the folder that $CORAL_DATA_TRAIN names, both for you and when your code is
  graded. Each line is one sequence, with these inputs:
  - `id`, and `sequence`, in the letters A, C, G and U;
  - `structure`, the predicted pairing, in dots and brackets;
  - `predicted_loop_type`: S stem, M multiloop, I internal loop, B bulge, H hairpin, E dangling end, X external loop;
  - `seq_length`, 107 or 130, and `seq_scored`, 68 or 91: how many positions from the start were measured.
  Its labels are lists of `seq_scored` numbers: `reactivity`, `deg_Mg_pH10` and `deg_Mg_50C`, which are scored, and
  `deg_pH10` and `deg_50C`, which are not.

  `solution.py` must define `predict(sequences)`. It gets the test sequences as a list of dicts with only the inputs,
  and returns a list with an array for each: `seq_scored` (or `seq_length`) rows, and the three columns reactivity,
  deg_Mg_pH10 and deg_Mg_50C. The score is the mean of the three columns' RMSEs over all scored positions.

  Rules:
  - Every value must be finite.
  - `predict` has 600 seconds, numpy and scipy, and no network. It may train, or load weights that you stored in
    the workspace. Learn from the training data only.
  - You will not see what it prints when graded, so test locally: `python solution.py` validates the seed.
  - When the run ends, the leading attempts are graded again on other sequences. Fitting the feedback gains nothing there.
direction: minimize
requirements: [numpy, scipy]
grader:
  use: openvaccine
  timeout: 600
  final: true
  # From eternagame/KaggleOpenVaccine (MIT licence), measured by the Das lab and Eterna.
  datasets:
    Kaggle_RYOS_testset.json.zip:
      url: https://raw.githubusercontent.com/eternagame/KaggleOpenVaccine/36ab118836ec3afdcfc551ee97b584fa44018cee/data/Kaggle_RYOS_data/Kaggle_RYOS_testset.json.zip
      sha256: d28e40a5c361c1c0c41626aa54f83a0512c312262ed19dcc183bef62ef7ec677
    nullrecurrent_cleaned_12Aug2021.json.zip:
      url: https://raw.githubusercontent.com/eternagame/KaggleOpenVaccine/36ab118836ec3afdcfc551ee97b584fa44018cee/data/nullrecurrent_cleaned_12Aug2021.json.zip
      sha256: aca5686310668e0daf393e5d6e8bba0cb1d5a4d2b7157b11274c60c8e0f2ec8e
