"""Prints the dependencies that pyproject.toml lists, for `pip install`.

python requirements/dependencies.py            all but TVM, to go beside a build of your own
python requirements/dependencies.py --floors   the oldest versions that it allows, with `check`
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
if "--floors" in sys.argv:
    wanted = [*project["dependencies"], *project["optional-dependencies"]["check"]]
    print(*(re.sub(r">=([\d.]+).*", r"==\1", line) for line in wanted))
else:
    print(*(line for line in project["dependencies"] if not line.startswith("apache-tvm")))
