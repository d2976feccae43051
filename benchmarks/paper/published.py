"""The figures that the two papers report, as means over three seeds, in percent."""

from __future__ import annotations

#: Table 1: the powers of n and of 1 / ε under the PL condition, or else under strong convexity.
RATES = {
    "csvrg-pl": "n / √ε",
    "sgd": "n / ε",
    "csvrg-reconstructed": "n / ∛ε",
    "katyusha": "n² log(1/ε)",
    "spiderboost": "n² log(1/ε)",
}

#: Table 2, and Appendix I.4 for AG News. Our copy of Table 2 lacks the line for CSVRG-PL.
FINAL_ACCURACY = {
    ("mnist", "sgd"): 98.34,
    ("fashion", "sgd"): 91.29,
    ("cifar10", "sgd"): 80.24,
    ("cifar100", "sgd"): 54.33,
    ("ag_news", "sgd"): 92.66,
    ("ag_news", "csvrg-pl"): 93.24,
}

LRS, SCHEDULES = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5), ("constant", "linear")
_GRIDS = {
    ("mnist", "sgd", "constant"): (95.90, 98.24, 98.50, 98.66, 98.16, 95.78),
    ("mnist", "sgd", "linear"): (93.73, 97.87, 98.37, 98.59, 98.66, 96.68),
    ("mnist", "csvrg-pl", "constant"): (96.41, 98.52, 98.62, 98.64, 98.78, 97.88),
    ("mnist", "csvrg-pl", "linear"): (93.89, 98.31, 98.40, 98.91, 98.74, 98.33),
    ("fashion", "sgd", "constant"): (81.68, 88.19, 88.82, 89.93, 89.51, 85.91),
    ("fashion", "sgd", "linear"): (78.54, 86.91, 88.74, 90.26, 90.35, 87.44),
    ("fashion", "csvrg-pl", "constant"): (82.13, 89.22, 89.02, 89.34, 88.48, 80.29),
    ("fashion", "csvrg-pl", "linear"): (78.42, 87.72, 89.29, 91.05, 90.64, 88.81),
    ("cifar10", "sgd", "constant"): (50.07, 70.93, 70.44, 79.33, 77.11, 65.76),
    ("cifar10", "sgd", "linear"): (45.08, 67.21, 75.09, 80.89, 80.95, 70.55),
    ("cifar10", "csvrg-pl", "constant"): (51.61, 75.81, 78.99, 80.44, 78.45, 77.01),
    ("cifar10", "csvrg-pl", "linear"): (46.11, 69.48, 78.67, 85.80, 85.89, 81.51),
    ("ag_news", "sgd", "constant"): (86.09, 90.47, 91.12, 25.00, 25.00, 25.00),
    ("ag_news", "sgd", "linear"): (82.61, 89.51, 90.74, 25.00, 25.00, 25.00),
    ("ag_news", "csvrg-pl", "constant"): (85.72, 90.29, 90.89, 25.00, 25.00, 25.00),
    ("ag_news", "csvrg-pl", "linear"): (79.84, 89.54, 90.54, 25.00, 25.00, 25.00),
}
#: Table 4, by data set, method, schedule and step size.
VALIDATION_ACCURACY = {
    (*key, lr): figure for key, line in _GRIDS.items() for lr, figure in zip(LRS, line, strict=True)
}

STEPS = (10, 50, 100, 200)
_REMOVALS = {
    ("mnist", "sgd"): ((99.19, 99.15), (99.25, 96.51), (99.26, 95.83), (99.18, 95.17)),
    ("mnist", "csvrg-pl"): ((99.26, 99.30), (99.23, 88.27), (99.26, 54.86), (99.19, 49.81)),
    ("fashion", "sgd"): ((94.52, 95.17), (94.75, 93.18), (94.61, 92.82), (94.57, 92.44)),
    ("fashion", "csvrg-pl"): ((94.94, 95.27), (94.87, 90.03), (94.70, 84.50), (94.48, 71.67)),
    ("cifar10", "sgd"): ((93.41, 95.30), (93.73, 90.49), (93.85, 90.05), (93.77, 87.61)),
    ("cifar10", "csvrg-pl"): ((94.05, 93.18), (93.71, 57.40), (93.43, 49.08), (93.15, 48.46)),
    ("cifar100", "sgd"): ((76.05, 81.47), (76.12, 75.35), (76.19, 75.12), (76.43, 76.14)),
    ("cifar100", "csvrg-pl"): ((76.47, 86.30), (75.68, 77.24), (74.23, 67.70), (73.50, 44.81)),
}
#: Tables 3 and 5, by data set, method and steps: the remember set's accuracy, and the forget set's.
REMEMBER_FORGET = {
    (*key, steps): pair
    for key, line in _REMOVALS.items()
    for steps, pair in zip(STEPS, line, strict=True)
}

#: The second paper has a plot and no figures. This is what its text says of each curve.
META_FINDINGS = {
    "gradient": "rises with the rounds, and leads",
    "scratch": "second, and does not improve",
    "everything": "near guessing, which is 20",
}


def choose_step(dataset: str, method: str) -> tuple[float, str]:
    """Return the best step size and schedule of Table 4. Other data sets get CIFAR-10's."""
    if (dataset, method, "linear") not in _GRIDS:
        dataset = "cifar10"
    grid = [(lr, schedule) for schedule in reversed(SCHEDULES) for lr in LRS]  # linear wins a tie
    return max(grid, key=lambda one: VALIDATION_ACCURACY[dataset, method, one[1], one[0]])
