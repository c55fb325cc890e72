"""The dashboard's panels on concentration."""

from lm_dynamics.pipeline.analysis import Logged
from lm_dynamics.report.dashboard import ANY_LAYER

_KEYS = {
    "Gradient against frequency, word predicted": "frequency/gradient_frequency_correlation",
    "Gradient against frequency, word read": "frequency/input_gradient_frequency_correlation",
    "Activations against frequency": "frequency/activation_frequency_correlation",
    "Gradient concentration": "concentration/gradient_concentration",
    "Activation concentration": "concentration/activation_concentration",
}
_CURVES = {title: f"{key}/(all|open|closed){ANY_LAYER}" for title, key in _KEYS.items()}
LOGGED = Logged(
    curves={"Concentration": _CURVES}, panels=["figures/frequency_correlation", "tables/words"]
)
