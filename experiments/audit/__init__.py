"""Evaluate the fairness of any model's predictions, without torch. See docs/audit.md.

api, scorer           `tadet.audit` and `tadet.scorer`, on Python values
operating_point       `tadet.select_threshold`
file_audit            `tadet audit`: the validation rows and thresholds, around:
loading               files to a `SampleTable` and `ModelOutputs`, using:
  sources             one input table, with its filters and duplicate rows
  alignment           all input tables, joined to the one that contains the target
  prediction_decoding predicted values to class indices
  score_columns       the prediction and score columns of a table
  run_files           the predictions.csv of a training run
  exclusions          training rows, and rows of other splits
scores                `ModelOutputs`, and the validation of scores
measuring             `Audit`, the result
"""
