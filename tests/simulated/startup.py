"""Puts the simulated GPU into torch and fastinf, if and when a process imports them."""

import atexit
import importlib.util
import json
import os
import sys
import uuid
from pathlib import Path

import simulated


class _AfterImport:
    """A finder that lets the usual ones load a module, and then calls a function on it."""

    def __init__(self, actions):
        self._actions, self._finding = actions, set()

    def find_spec(self, name, path=None, target=None):
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if name == "torch._C":  # which asks, once and for all, whether there is CUDA
            _apply_environment()
            simulated.native().set_ptx_folder(str(simulated.PTX_FOLDER))
            simulated.native().install()
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module):
                execute(module)
                self._actions[name](module)

            spec.loader.exec_module = execute_and_act
        return spec


def _prepare_torch(extension):
    importlib.import_module("simulated.torch_cuda").extend(extension)


def _finish_torch(_):
    importlib.import_module("simulated.torch_cuda").finish()


def _prepare_fastinf(extension):
    importlib.import_module("torch")
    for name, function in vars(simulated.native()).items():
        if name.startswith("cuda_"):
            setattr(extension, name, function)


def _apply_environment():
    settings = simulated.native().settings
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        known = [index for index in visible.split(",") if index.isdigit()]
        settings.devices = min(settings.devices, len(known))
    for setting in os.environ.get("SIMULATED_GPU", "").split():
        name, _, value = setting.partition("=")
        if name == "plant":
            simulated.plant_for_good(*value.split(":"))
        else:
            setattr(settings, name, int(value))
    if folder := os.environ.get("SIMULATED_COVERAGE"):
        atexit.register(_save_coverage, Path(folder).resolve())


def _save_coverage(folder):
    if coverage := simulated.native().coverage():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{uuid.uuid4()}.json").write_text(json.dumps(coverage))


def activate():
    simulated.ACTIVE = True
    actions = {"torch._C": _prepare_torch, "torch": _finish_torch, "fastinf._C": _prepare_fastinf}
    sys.meta_path.insert(0, _AfterImport(actions))
