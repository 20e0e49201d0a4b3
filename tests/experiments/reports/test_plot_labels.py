from experiments.plots.rendering import wrap_label


def test_long_column_name_breaks_after_an_underscore():
    assert wrap_label("High_Cheekbones", 14) == "High_\nCheekbones"
    assert wrap_label("High_Cheekbones", 28) == "High_Cheekbones"
