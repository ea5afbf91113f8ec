"""Any sequence of operations leaves a store that matches a fresh import and fit of the rows that remain."""

import re
import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import eadrm_dist as ed
from eadrm_dist.errors import InputError, StoreError
from eadrm_dist.store import get_fit_status, open_screen
from tests.store.plates import DOSES, PLATE_OPTIONS, make_plate
from tests.store.support import FailingStore, fit_inline, load_raw_dataset, write_with_xarray

BLOCK_SIZE = 4
MAX_WRITES_BEFORE_KILL = 120


class StoreMachine:
    """Applies each operation to a real store, and to a model of it: the table, and the rows of each exclusion."""

    def __init__(self, directory, seed):
        self.random = np.random.default_rng(seed)
        self.store = directory / "screen.zarr"
        self.plates = []
        self.excluded_wells = {}  # by exclusion number: a set of (plate, well)
        self.settings = {}  # all that any fit was told
        self.plates.append(self.make_next_plate())
        ed.import_table(self.plates[0], self.store, **PLATE_OPTIONS)
        self.fit()

    def make_next_plate(self):
        name = f"P{len(self.plates)}"
        doses = DOSES if self.random.random() < 0.5 else np.geomspace(0.001, 30, self.random.integers(7, 11))
        return make_plate(name, [f"{name}-{letter}" for letter in "ABC"], self.random.integers(1000), doses)

    def get_remaining_rows(self):
        table = pd.concat(self.plates, ignore_index=True)
        excluded = set().union(*self.excluded_wells.values())
        return table[[well not in excluded for well in zip(table.Plate, table.Well, strict=True)]]

    def append_plate(self):
        self.plates.append(self.make_next_plate())
        ed.import_table(self.plates[-1], self.store, append=True, **PLATE_OPTIONS)

    def append_duplicate(self):
        duplicate = self.plates[self.random.integers(len(self.plates))].assign(Plate="renamed")
        with pytest.raises(InputError, match="already"):
            ed.import_table(duplicate, self.store, append=True, **PLATE_OPTIONS)

    def exclude_sample_well(self):
        self.exclude_well(f"{self.random.choice(list('ABC'))}{self.random.integers(2, 9):02}")

    def exclude_control_well(self):
        self.exclude_well(f"{self.random.choice(list('AB'))}{self.random.choice(['01', '12'])}")

    def exclude_well_on_all_plates(self):
        for entry in ed.exclude(self.store, well="A03"):
            self.excluded_wells[entry.number] = {(plate.Plate[0], "A03") for plate in self.plates}

    def exclude_well(self, well):
        plate_name = f"P{self.random.integers(len(self.plates))}"
        for entry in ed.exclude(self.store, {"plate": plate_name}, well=well):
            self.excluded_wells[entry.number] = {(plate_name, well)}

    def undo_exclusion(self):
        if self.excluded_wells:
            number = int(self.random.choice(list(self.excluded_wells)))
            ed.exclude(self.store, undo=True, number=number)
            del self.excluded_wells[number]

    def undo_all_and_exclude(self):
        self.exclude_sample_well()
        while self.excluded_wells:
            self.undo_exclusion()
        self.exclude_sample_well()

    def fit(self, **settings):
        fit_inline(self.store, block_size=BLOCK_SIZE, force_unlock=True, **settings)
        self.settings |= settings
        assert get_fit_status(self.store).is_complete

    def change_hit_threshold(self):
        self.fit(min_share=float(self.random.uniform(0.1, 0.99)))

    def kill_and_resume_fit(self):
        self.exclude_sample_well()
        failing_store = FailingStore(self.store)
        failing_store.max_write_count = self.random.integers(5, MAX_WRITES_BEFORE_KILL)
        with suppress(StoreError):
            fit_inline(failing_store, block_size=BLOCK_SIZE)
        self.check_invariants()
        self.fit()

    def copy_with_xarray(self):
        copy = self.store.with_name("copy.zarr")
        write_with_xarray(xr.open_zarr(self.store).load(), copy)
        shutil.rmtree(self.store)
        copy.rename(self.store)

    def check_invariants(self):
        """The points are always those of the model. Complete results are either refused or those of a fresh fit."""
        expected = ed.read_table(self.get_remaining_rows(), **PLATE_OPTIONS)
        actual = open_screen(self.store).load()
        assert actual.curve.values.tolist() == expected.curve.values.tolist()
        unmasked = actual.response.where(actual.get("eadrm_excluded", 0) == 0)
        for actual_row, expected_row in zip(unmasked.values, expected.response.values, strict=True):
            np.testing.assert_allclose(actual_row[np.isfinite(actual_row)], expected_row[np.isfinite(expected_row)])
        assert [entry.number for entry in ed.exclusions(self.store) if not entry.undone] == list(self.excluded_wells)
        try:
            fitted = ed.open_fit(self.store).load()
        except StoreError as error:
            assert re.search("out of date|has no results", str(error))  # noqa: PT017  # a killed refit may leave none
            return
        if "eadrm_complete" in fitted.attrs:
            expected = ed.fit(expected, **self.settings)
            for name in ("n_points", "active"):
                np.testing.assert_array_equal(fitted[name], expected[name])
            np.testing.assert_allclose(fitted.ec50, expected.ec50, rtol=1e-3)


OPERATIONS = (
    StoreMachine.append_plate,
    StoreMachine.append_duplicate,
    StoreMachine.exclude_sample_well,
    StoreMachine.exclude_control_well,
    StoreMachine.exclude_well_on_all_plates,
    StoreMachine.undo_exclusion,
    StoreMachine.undo_all_and_exclude,
    StoreMachine.fit,
    StoreMachine.change_hit_threshold,
    StoreMachine.kill_and_resume_fit,
    StoreMachine.copy_with_xarray,
)


@pytest.mark.parametrize(("seed", "pipeline"), [(1, "BatchedCodecPipeline"), (2, "FusedCodecPipeline")])
def test_all_operations_in_random_order_match_a_fresh_import_and_fit(tmp_path, seed, pipeline):
    with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{pipeline}"}):
        machine = StoreMachine(tmp_path, seed)
        for operation in machine.random.permutation(OPERATIONS):
            operation(machine)
            machine.check_invariants()
        machine.fit()
        machine.check_invariants()
    assert (load_raw_dataset(machine.store).status == "ok").all()
