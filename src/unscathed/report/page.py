"""One self-contained HTML page."""

from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from unscathed import __version__
from unscathed.campaigns.results import Results
from unscathed.campaigns.scan_result import Scan
from unscathed.plots.style import save
from unscathed.report import scans, sweeps
from unscathed.report.sections import Section, settings_section
from unscathed.support import files
from unscathed.support.errors import InputError, listing


def write_page(folder: Path, title: str, sections: Iterable[Section]) -> Path:
    """Write report.html, and each figure as SVG and PDF under figures/."""
    drawn = [
        (
            section,
            [save(figure, folder / "figures" / files.slug(name)) for name, figure in section.figures.items()],
        )
        for section in sections
    ]
    pages = Environment(loader=PackageLoader("unscathed.report", "."), autoescape=True, undefined=StrictUndefined)
    files.write(
        folder / "report.html",
        pages.get_template("page.html").render(title=title, sections=drawn, version=__version__),
    )
    return folder / "report.html"


def write_report(results: Results | Scan, folder: str | Path) -> Path:
    """Write the page and the figures of a sweep, a comparison or a scan into `folder`. Returns the page's path."""
    settings = results.run["settings"]
    if isinstance(results, Scan):
        title, sections = (
            f"Every single {settings['fault']} fault of {listing(settings['methods'])}",
            scans.sections(results),
        )
    elif results.trials.empty:
        raise InputError("there are no trials to report yet. Run the command again to finish it.")
    else:
        title, sections = f"Resilience to {settings['fault']}", sweeps.sections(results)
    return write_page(
        Path(folder), f"{title} on {listing(settings['data'])}", [*sections, settings_section(results.run)]
    )
