"""A script that prints a workbook's non-empty cells as JSON Lines: `python workbook_process.py PATH MEMORY_BYTES`.

calamine allocates each sheet as a dense rectangle and aborts the process if an allocation fails, so it runs in a child
process with a memory limit. Each output line is `[sheet_name, row_number, [[column_index, value], ...]]`, where a null
value is a formula with no saved result. A line that is a JSON string is an error message, and a non-zero exit status
means that memory ran out. The script does not import promptweir, which keeps its start-up short.
"""

import json
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

_MAX_SHEET_ROWS = 1_048_576


def print_cells(path: Path) -> None:
    from python_calamine import CalamineWorkbook

    formula_workbook = _open_formula_workbook(path)
    with CalamineWorkbook.from_path(path) as workbook:
        for sheet_name in workbook.sheet_names:
            rows: defaultdict[int, dict[int, Any]] = defaultdict(dict)
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
            # iter_rows starts at the sheet's first row, but at its first used column.
            for row_number, values in enumerate(sheet.iter_rows() if sheet.start else (), 1):
                if sheet.start and values.count("") < len(values):
                    rows[row_number] = {i: value for i, value in enumerate(values, sheet.start[1]) if value != ""}
            for row_number, column_index in _find_formula_cells(formula_workbook, sheet_name):
                if rows[row_number].get(column_index, 0) == 0:  # calamine reads a missing result as empty or zero
                    rows[row_number][column_index] = None
            for row_number in sorted(rows):
                print(json.dumps([sheet_name, row_number, list(rows[row_number].items())], default=str))


def _open_formula_workbook(path: Path) -> Any:
    """Return an openpyxl workbook if `path` has formulas that are to be calculated on load, else None."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "xl/workbook.xml" not in names or b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml"):
            return None
        if not any(b"</f>" in archive.read(name) for name in names if name.startswith("xl/worksheets/")):
            return None
    import openpyxl

    return openpyxl.load_workbook(path.open("rb"), read_only=True)


def _find_formula_cells(formula_workbook: Any, sheet_name: str) -> Iterator[tuple[int, int]]:
    """Yield the row number (from 1) and column index (from 0) of each formula."""
    if formula_workbook is None or (sheet := formula_workbook[sheet_name]) not in formula_workbook.worksheets:
        return
    sheet.reset_dimensions()
    for cells in islice(sheet.iter_rows(), _MAX_SHEET_ROWS):
        yield from ((cell.row, cell.column - 1) for cell in cells if cell.data_type == "f")


def main() -> None:
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # the inherited hard limit is already lower
            resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[2]),) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        print_cells(Path(sys.argv[1]))
    except MemoryError:
        raise
    except BaseException as error:  # openpyxl has no exception class, and a Rust panic is not an Exception
        if "PyObject pointer is null" in str(error):  # how PyO3 reports a failed Python allocation
            raise
        print(json.dumps(str(error) if "calamine" in type(error).__module__ else type(error).__name__))


if __name__ == "__main__":
    main()
