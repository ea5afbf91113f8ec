"""Follows the manual's walk-throughs, and keeps their pictures: python -m benchmarks.walkthrough_pictures"""

import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.examples import ROOT, run_examples

PAGES = ("first-plate.md", "tutorial.md", "clusters.md")
MAX_PIXELS = 1400
COLOUR_COUNT = 128


def main() -> None:
    """Run the examples of the pages named in the arguments, or else of `PAGES`, and save their pictures."""
    for page in sys.argv[1:] or PAGES:
        with tempfile.TemporaryDirectory() as directory:
            process = run_examples((ROOT / "docs" / page).read_text(), directory)
            print(process.stdout, process.stderr)  # for the output that the page quotes
            process.check_returncode()
            for path in Path(directory).glob("*.png"):
                picture = Image.open(path).convert("RGB")
                picture.thumbnail((MAX_PIXELS, MAX_PIXELS), Image.Resampling.LANCZOS)
                quantised = picture.quantize(COLOUR_COUNT, Image.Quantize.FASTOCTREE)
                quantised.save(ROOT / "docs" / "images" / path.name, optimize=True)


if __name__ == "__main__":
    main()
