"""Turns a failed import into the flag that mends it."""

import re
import sys

_MISSING = re.compile(r"No module named \\?['\"]([A-Za-z]\w{0,60})((?:\.\w+)*)\\?['\"]", re.ASCII)
_STAND_INS = ("openevolve", "shinka")
_PACKAGES = {
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "PIL": "pillow",
    "pywt": "PyWavelets",
    "shinka": "shinka-evolve",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
}


def advice(said: str) -> str:
    """Empty unless `said` tells of a missing module."""
    for module, inner in reversed(_MISSING.findall(said)):
        if module.lower() == "coral":
            return (
                f"'coral{inner[:80]}' is a part of CORAL that has no stand-in here. Change the code not to import it."
            )
        if module not in sys.stdlib_module_names and (not inner or module in _STAND_INS):
            flag = f"--with {_PACKAGES.get(module, module)}"
            return f"The module '{module}' is not installed. If the task needs that package, start it with: {flag}"
    return ""
