"""Compares two tables or files by key, as an ordinary job."""

from fanfold.files.kinds import CsvFile, ExcelFile, ParquetFile
from fanfold.reconcile.job import reconcile
from fanfold.reconcile.sides import Side

__all__ = ["CsvFile", "ExcelFile", "ParquetFile", "Side", "reconcile"]
