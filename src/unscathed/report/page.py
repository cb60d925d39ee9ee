"""One self-contained HTML page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from unscathed import __version__
from unscathed.analysis.figures.style import render
from unscathed.campaigns.results import Results
from unscathed.campaigns.scan.result import Scan
from unscathed.campaigns.store import written
from unscathed.report import scans, sweeps
from unscathed.report.sections import Section, settings_section
from unscathed.support import files
from unscathed.support.errors import InputError, listing


def write_page(folder: Path, title: str, sections: Iterable[Section], warnings: Sequence[str] = ()) -> Path:
    """Write report.html, with any `warnings` at its top, and each figure as SVG and PDF under figures/."""
    written.check(folder, "report.html")
    drawn = [(each, [_saved(folder, *figure) for figure in each.figures.items()]) for each in sections]
    pages = Environment(loader=PackageLoader("unscathed.report", "."), autoescape=True, undefined=StrictUndefined)
    page = pages.get_template("page.html").render(title=title, warnings=warnings, sections=drawn, version=__version__)
    written.write(folder, "report.html", page)
    # Its time says that it is newer than the tables, also where its content has stayed the same.
    (folder / "report.html").touch()
    return folder / "report.html"


def _saved(folder: Path, name: str, figure: Figure) -> str:
    """Write a figure's files, and return its SVG element."""
    contents = render(figure)
    for kind, content in contents.items():
        written.write(folder, f"figures/{files.slug(name)}.{kind}", content)
    return contents["svg"][contents["svg"].index(b"<svg") :].decode()


def write_report(results: Results | Scan, folder: str | Path) -> Path:
    """Write the page and the figures of a sweep, a comparison or a scan into `folder`. Returns the page's path."""
    settings = results.run["settings"]
    if isinstance(results, Scan):
        title = f"Every single {settings['fault']} fault of {listing(settings['methods'])}"
        sections = scans.sections(results)
    elif results.trials.empty:
        raise InputError("there are no trials to report yet. Run the command again to finish it.")
    else:
        title, sections = f"Resilience to {settings['fault']}", sweeps.sections(results)
    title += f" on {listing(settings['data'])}"
    return write_page(Path(folder), title, [*sections, settings_section(results.run)], results.warnings)
