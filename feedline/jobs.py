"""Fits the jobs of a command to Hydra: their folders, their failures, and a sweep's results.

A launcher may run each job in another process, or on another machine. So the jobs of a sweep
leave notes in its folder, from which the command prints the table.
"""

import json
import math
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from feedline.censor import censored, public
from feedline.config.command_line import UNSET, quoted
from feedline.config.nodes import leaves
from feedline.config.resolve import new_folder
from feedline.config.secrets import public_override, remember_secrets, settings_in
from feedline.distributed import cluster
from feedline.distributed.failures import exit_code, is_first
from feedline.distributed.signals import Stopped
from feedline.errors import UserError

AT_THE_END = ExitStack()  # what is left to do once Hydra has returned
LONGEST_NAME = 120  # bytes, of a job's folder
ERROR_LOG = "error.log"


class Failed(Exception):
    """A job's failure, as Hydra's callbacks see it. Its argument is what to give sys.exit."""


def run(job: Callable[[], None]) -> float | None:
    """Run a job. In a sweep, return its best monitored score."""
    try:
        job()
    except (Stopped, KeyboardInterrupt) as stop:
        sys.exit(exit_code(stop))
    except (Exception, SystemExit) as error:
        raise Failed(exit_code(error)) from None
    hydra = HydraConfig.get()
    is_sweep = hydra.mode == RunMode.MULTIRUN
    return best_of(Path(hydra.runtime.output_dir)).get("score") if is_sweep else None


@contextmanager
def fatal() -> Iterator[None]:
    """Exit at an error in a callback, of which Hydra would only warn."""
    try:
        yield
    except (UserError, OSError, OmegaConfBaseException) as error:
        sys.exit(censored(f"Error: {error}"))
    except Exception as error:
        sys.exit(exit_code(error))


class Jobs(Callback):
    """Hydra's first callback, which runs before the user's at a start, and after them at an end."""

    @fatal()
    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        """Make Hydra's output folder the run's, if it is named or if Hydra has a use for it."""
        hydra = config.hydra
        uses = hydra.job.chdir, hydra.output_subdir, hydra.job_logging.root, [*hydra.callbacks][1:]
        if hydra.run.dir != UNSET or any(uses):
            refuse_saving_secrets(config)
            hydra.run.dir = str(choose_folder(config, "run"))

    def on_run_end(self, config: DictConfig, **ended: Any) -> None:
        """Exit with the report of a job that has failed."""
        if ended["job_return"].status == JobStatus.FAILED:
            sys.exit(ended["job_return"]._return_value.args[0])

    @fatal()
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Choose the sweep's folder, and have each job ask `job_folder` for its own."""
        hydra = config.hydra
        remember_secrets(settings_of(config))
        check_plugins(config)
        refuse_saving_secrets(config)
        self.folder = choose_folder(config, "sweep")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.subdir = as_written(hydra.sweep)["subdir"]
        self.fixed = [parsed(override) for override in as_written(hydra.overrides.task)]
        self.notes = scratch_folder(self.folder if is_first() else None)
        AT_THE_END.push(self.finish)

        OmegaConf.register_new_resolver("job_folder", self.job_folder, replace=True)
        hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(str(self.folder))}")
        hydra.overrides.hydra.append("hydra.sweep.subdir=${job_folder:}")
        hydra.sweep.dir = str(self.folder)
        if secret_keys(config) or not is_first():  # Hydra saves the command there
            hydra.sweep.dir = str(nowhere := scratch_folder(None))
            (nowhere / "multirun.yaml").symlink_to(os.devnull)
        if "submitit_folder" in hydra.launcher:  # its jobs would not find the script's modules
            os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))

    def job_folder(self, *, _root_: DictConfig) -> str:
        """Return a job's folder, named by hydra.sweep.subdir or else by the overrides that vary."""
        number = _root_.hydra.job.num
        parent = Path(run_dir_of(_root_) or self.folder).absolute()
        if self.subdir != UNSET:
            remember_secrets(settings_of(_root_))  # a launcher may have started this process
            name = censored(str(DictConfig({"name": self.subdir}, parent=_root_).name))
            return str(parent / self.claim(name, number))
        varying = [
            o for o in as_written(_root_.hydra.overrides.task) if parsed(o) not in self.fixed
        ]
        name = ",".join(public_override(o).lstrip("+") for o in varying) or f"job={number}"
        name, numbered = self.claim(name, number), parent / str(number)
        begun = numbered.is_dir() and not numbered.is_symlink()  # by an earlier release
        return str(numbered if begun else parent / as_file_name(name))

    def claim(self, name: str, number: int) -> str:
        """Return the name, with the job's number if another job has it: it would be resumed."""
        claim = self.notes / f"{as_file_name(name)}.claim"
        with suppress(FileExistsError), open(claim, "x") as file:
            file.write(str(number))
        if claim.read_text() != str(number):
            name += f",job={number}"
        self.name = name  # for on_job_end, in this same process
        return name

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        """Leave a note of a sweep's job, and give the sweeper a score, so that it goes on."""
        if config.hydra.mode != RunMode.MULTIRUN:
            return
        folder, number = Path(config.hydra.runtime.output_dir), config.hydra.job.num
        failed, log = job_return.status == JobStatus.FAILED, folder / ERROR_LOG
        report = job_return._return_value.args[0] if failed else None
        best = {} if failed else best_of(folder)
        note = {"number": number, "name": self.name, "best": best, "log": failed and str(log)}
        (self.notes / f"{number}.{os.getpid()}.json").write_text(json.dumps(note))
        if isinstance(report, str):
            print(report, file=sys.stderr)
        if is_first():
            log.unlink(missing_ok=True)
            if failed:
                log.write_text(f"{report}\n", errors="backslashreplace")
            remove_if_empty(folder)  # Hydra made it, and a job such as mode=check writes nothing
            if self.subdir == UNSET:
                link(folder, number)
        job_return.status = JobStatus.COMPLETED
        job_return.return_value = objective(best, config.hydra.sweeper)

    def finish(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Print the table, and exit with an error if any job has failed."""
        found = (json.loads(path.read_text()) for path in self.notes.glob("*.json"))
        notes = sorted({note["number"]: note for note in found}.items())
        failed = {f"#{number}": note["log"] for number, note in notes if note["log"]}
        if is_first():
            print(table([note for _, note in notes]), end="")
            for number, log in failed.items():
                print(f"Job {number} failed: see {log}")
        if failed and not error:  # the other jobs have still run
            sys.exit(f"Error: these jobs of the sweep failed: {', '.join(failed)}")


def as_written(node: Any) -> Any:
    return OmegaConf.to_container(node, resolve=False)


def run_dir_of(config: DictConfig) -> str | None:
    """Return run_dir, unless it refers to Hydra's output folder, which is yet to be chosen."""
    run_dir = OmegaConf.select(config, "run_dir", throw_on_resolution_failure=False)
    return os.path.expanduser(str(run_dir)) if run_dir else None


def choose_folder(config: DictConfig, kind: str) -> Path:
    """Return the folder of a "run" or a "sweep": the one that the user names, or else a new one."""
    hydras = config.hydra[kind].dir
    if "override_dirname" in as_written(config.hydra[kind])["dir"]:
        hydras = censored(hydras)  # it has the values of the variables that the command reads
    names = [run_dir_of(config), None if hydras == UNSET else hydras]
    folders = {Path(name).expanduser().absolute() for name in names if name}
    if len(folders) > 1:
        raise UserError(
            f"run_dir and hydra.{kind}.dir name different folders. Leave one of them out."
        )
    if not (folders or is_first()):
        return scratch_folder(None)  # the job takes rank 0's
    folder = folders.pop() if folders else new_folder().absolute()
    if not folder.exists():
        AT_THE_END.callback(remove_if_empty, folder)
    return folder


def scratch_folder(parent: Path | None) -> Path:
    """Return a hidden folder that lasts until the command ends."""
    return Path(AT_THE_END.enter_context(TemporaryDirectory(prefix=".sweep", dir=parent)))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def is_plugin(node: DictConfig) -> bool:
    """Return whether a launcher or a sweeper is another than Hydra's basic one."""
    return not node._target_.startswith("hydra._internal.")


def check_plugins(config: DictConfig) -> None:
    """Refuse a launcher or a sweeper that cannot serve this command."""
    sweeper = config.hydra.sweeper
    if cluster.is_launched() and (is_plugin(sweeper) or is_plugin(config.hydra.launcher)):
        raise UserError(
            "Under torchrun or srun, each rank would start jobs of its own. With this "
            "hydra/launcher or hydra/sweeper, start python train.py alone, and give it nproc."
        )
    if "direction" in sweeper and (config.mode != "train" or OmegaConf.is_list(sweeper.direction)):
        raise UserError(
            "A sweeper gets one score from each job, that of `monitor` in training. "
            "It needs mode=train, and a single hydra.sweeper.direction."
        )


def settings_of(config: DictConfig) -> list[tuple[str, str]]:
    """Return the `leaves` of the command and of the files of settings, as they were written."""
    own = {key: each for key, each in as_written(config).items() if key != "hydra"}
    return [*settings_in(as_written(config.hydra.overrides.task)), *leaves(own)]


def secret_keys(config: DictConfig) -> list[str]:
    """Return the keys whose secrets are written out, and not read from the environment."""
    values = ((k, int(v) if v.isdecimal() else v) for k, v in settings_of(config))
    return [k for k, v in values if v not in ("None", "True", "False") and public(k, v) != v]


def refuse_saving_secrets(config: DictConfig) -> None:
    """Refuse a secret that Hydra or a plug-in would itself write to a file, or in a name."""
    hydra, is_sweep = config.hydra, config.hydra.mode == RunMode.MULTIRUN
    folders = as_written(hydra.sweep if is_sweep else hydra.run)
    savers = {
        "hydra.output_subdir": hydra.output_subdir,
        "hydra.job.override_dirname": "override_dirname" in str(folders),
        "this hydra/launcher": is_sweep and "submitit_folder" in hydra.launcher,
        "this hydra/sweeper": is_sweep and is_plugin(hydra.sweeper),
    }
    if (used := [name for name in savers if savers[name]]) and (keys := secret_keys(config)):
        raise UserError(
            f"With {used[0]}, the secret in {keys[0]} would be saved. Put it in a variable such as "
            f"SECRET, and type this in its place: '++{keys[0]}=${{oc.env:SECRET}}'"
        )


def objective(best: dict[str, Any], sweeper: DictConfig) -> float:
    """Return what a sweeper gets for a job. Optuna's is signed, so that it seeks the best."""
    if "direction" not in sweeper:
        return best.get("score", math.nan)
    merit = best.get("merit", -math.inf)
    return merit if str(sweeper.direction).endswith("maximize") else -merit


def table(notes: list[dict[str, Any]]) -> str:
    """Return a line for each job that has a score, the best first."""
    results = [(note["best"], note["name"]) for note in notes if note["best"]]
    results.sort(key=lambda result: -result[0]["merit"])
    lines = [
        f"{best['monitor']} {best['score']:<10.5g} at step {best['step']:<8} {name}\n"
        for best, name in results
    ]
    return "".join(["\nThe sweep's results, best first:\n", *lines]) if lines else ""


def as_file_name(name: str) -> str:
    """Return a name that suits a folder. Two names never become one."""
    plain = re.sub(r"[^\w.,=+-]+", "_", name)
    if plain == name and len(name.encode()) <= LONGEST_NAME:
        return name
    start = plain.encode()[:LONGEST_NAME].decode(errors="ignore")
    return f"{start}~{zlib.crc32(os.fsencode(name)):08x}"


def link(folder: Path, number: int) -> None:
    """Link a job's number to its folder, unless the user has taken that name."""
    numbered = folder.with_name(str(number))
    with suppress(OSError):
        if numbered.is_symlink() and re.fullmatch(r"[^/]+=[^/]*", os.readlink(numbered)):
            numbered.unlink()  # it leads to the job of an earlier sweep
        if folder.is_dir():
            numbered.symlink_to(folder.name)


def parsed(override: str) -> Any:
    """Return an override's key and value, or None if it is a sweep or no override at all."""
    with suppress(HydraException):
        found = OverridesParser.create().parse_override(override)
        return None if found.is_sweep_override() else (found.key_or_group, found.value())
    return None


def best_of(folder: Path) -> dict[str, Any]:
    """Return what a run's summary.json says of its best validation, if it has had one."""
    path = folder / "summary.json"
    return json.loads(path.read_text()).get("best", {}) if path.exists() else {}
