"""A training that starts in no time: it tells the hook's session what a framework would, and copies a real save.

`faults.json` maps each fault to the steps at which it strikes, and each step is logged to `trace`.
"""

import argparse
import gc
import json
import math
import os
import shutil
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", default=os.environ.get("OUT"))
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--seed")
parser.add_argument("--init")
parser.add_argument("--from_step", type=int)
parser.add_argument("--from_scratch", action="store_true")
parser.add_argument("--master_port")
parser.add_argument("--nnodes", type=int, default=1)
parser.add_argument("--node_rank", type=int, default=0)
options = parser.parse_args()
session = next(found for found in gc.get_objects() if type(found).__name__ == "Session")
settings, faults = session.settings, json.loads(Path("faults.json").read_text())
run = Path(settings.run or options.output_dir)


def strikes(fault, step):
    """Once at each step that is listed for it."""
    mark = Path(f"struck-{fault}-{step}")
    if step not in faults.get(fault, ()) or mark.exists():
        return False
    mark.touch()
    return True


def loss_at(step):
    """`levels` gives the loss from step 105 on, by the rate. Before that it settles at 1."""
    if "levels" not in faults:
        return 1 / step
    return 1 + math.exp(-step / 10) if step < 105 else faults["levels"].get(f"{settings.lr_scale:g}", 1)


def trace(step):
    with open("trace", "a") as file:
        row = {"step": step, "rate": settings.lr_scale, "run": run.name, "pid": os.getpid(), "node": options.node_rank}
        print(json.dumps(row), file=file)


session.note_own_resume(options.init)
session.note_run(run)
step = max((int(path.name[5:]) for path in run.glob("step_*")), default=0)
if options.from_scratch and settings.checkpoint is None:
    step = 0
if options.from_step and settings.checkpoint is None:
    step = options.from_step
    session.note_own_resume(run, run / f"step_{step}")
assert settings.checkpoint in (None, str(run / f"step_{step}")), "a later save was left in the run"
if options.node_rank:
    Path(session.folder, "ranks", str(options.node_rank)).write_text(f"{os.uname().nodename} {os.getpid()}")
    trace(step + 1)
    while not Path("done").exists():
        time.sleep(0.05)
    sys.exit()
while options.nnodes > 1 and not Path(session.folder, "ranks", "1").exists():
    time.sleep(0.05)

run.mkdir(parents=True, exist_ok=True)
(run / "train.log").write_text(f"from step {step}")
session.loaded, session.progress.step = True, step
session.note_start(settings.precision or "bf16")
if step < options.steps:
    session.before_update(None)
    session.emit("training", step=step, world_size=options.nnodes, micro_batch=None, can_checkpoint_activations=False)
is_ruined = False
while step < options.steps:
    step = session.progress.step = step + 1
    trace(step)
    is_poisoned = step in faults.get("poison", ()) and not session.skips_update(step)
    is_ruined |= is_poisoned or (step in faults.get("unstable", ()) and settings.lr_scale == 1)
    session.emit("steps", rows=[(step, math.nan if is_ruined else loss_at(step), None)])
    if strikes("crash", step) or step in faults.get("bug", ()):
        os._exit(3)
    if not is_ruined and strikes("wait", step):
        time.sleep(300)
    if strikes("requeue", step):
        session.emit("notice", number=signal.SIGUSR1, is_handled=True)
        os._exit(99)
    if step % 10 == 0:
        with session.saving(str(run / f"step_{step}"), str(run)):
            shutil.copytree(
                os.environ["SAVE_TEMPLATE"], run / f"step_{step}", copy_function=shutil.copy, dirs_exist_ok=True
            )
(run / "final").write_text("ruined" if is_ruined else "sound")
session.note_end()
if not is_ruined:
    Path("done").touch()
