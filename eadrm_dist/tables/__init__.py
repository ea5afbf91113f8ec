"""Reading tables as screens, and exporting results as tables.

Reading has three steps, each with its own package: `cells` parses files, `columns` assigns roles to their columns, and
`building` assembles the screen. With a plate map, `readers` first converts a plate reader's export to a table of wells.
"""

# The command line reads `tables.options` to show its help, and must not wait for pandas and Arrow.
lazy from eadrm_dist.tables.building.plates import normalise_plates
lazy from eadrm_dist.tables.formats import check_export_path, is_table_path
lazy from eadrm_dist.tables.options import TableKeywords, TableOptions
lazy from eadrm_dist.tables.reading import import_table, read_table
lazy from eadrm_dist.tables.table_persistence import persist_tables
lazy from eadrm_dist.tables.writing import export, to_table

__all__ = [
    "TableKeywords",
    "TableOptions",
    "check_export_path",
    "export",
    "import_table",
    "is_table_path",
    "normalise_plates",
    "persist_tables",
    "read_table",
    "to_table",
]
