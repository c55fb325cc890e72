"""Made-up curves of similarity and of read-outs, for the `made_up` fixture."""

STEPS = (0, 10, 100, 1000)
EARLY, LATE = (0.2, 0.45, 0.45, 0.4), (0.1, 0.1, 0.15, 0.2)
FALLING, FLAT = (0.19, 0.2, 0.15, 0.13), (0.2,) * 4


def similarity(tagger, values, untrained=(0.15,) * 4, chance=0.05):
    curves = {"": values, "untrained": untrained, "misaligned": (chance,) * 4}
    return {
        ("fixed_rank_cca", 1, tagger, control): dict(zip(STEPS, curve, strict=True))
        for control, curve in curves.items()
    }


def readout(group, values, error=0.01, permuted=(0.1,) * 4):
    curves = {("readout_accuracy", 1, group, ""): values}
    curves["readout_accuracy", 1, group, "majority"] = (0.11,) * 4
    curves["readout_accuracy", 1, group, "permuted"] = permuted
    curves["readout_standard_error", 1, group, ""] = (error,) * 4
    return {key: dict(zip(STEPS, curve, strict=True)) for key, curve in curves.items()}
