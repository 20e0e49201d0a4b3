"""The most accurate model within a fairness budget, from images or from any model's features.

The method is a cross-fitted stacking ensemble, followed by a linear decision rule that is fitted
under a penalty on the gaps between groups. A *cell* is one (class, group) pair.

The engine works on arrays:

    labels              class, groups and person of each row; folds and sample weights
    group_imputation    groups for the rows that have none
    readers             the base learners, which score the cells
    rate_penalties      differentiable penalties on the groups' rates; threshold moving
    logistic_solver     logistic regression on a few scores, with closed-form gradients
    decision_rule       the meta-learner, and the decision rule under those penalties
    candidates          one cross-validated rule for each penalty weight
    selection           the candidate that a budget takes
    model               all the fitted parts as one `tadet.Model`
    pipeline            the steps that fit such a model

Its callers:

    label_encoding      labels from Python values
    classifier          `tadet.FairClassifier`
    head_fitting        the engine with linear steps only, folded into a network's last layer
    inputs              the data of `tadet debias`: images or features
    split_reassignment  the split, when few people have a known group
    run                 the run directory of `tadet debias`
"""
