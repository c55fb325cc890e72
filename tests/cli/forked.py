"""Real processes that need not import PyTorch and Lightning, which takes ten seconds each time."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

_IMPORTED = ["lm_dynamics.cli.replicate", "lm_dynamics.api.training", "lm_dynamics.api.analysis"]


class Forked:
    """As `Popen` of a Python command line, but forked from a server that has done the imports."""

    def __init__(self, arguments, *, stdout, stderr, env=os.environ):
        python, *arguments = map(str, arguments)
        assert python == sys.executable
        self._files = Path(stdout.name), Path(stderr.name)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTED)
        self._process = context.Process(target=_python, args=(arguments, dict(env), self._files))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def kill(self):
        self._process.kill()
        self._process.join()

    def output(self):
        return self._files[0].read_text()

    def errors(self):
        return self._files[1].read_text()


def _python(arguments, environment, files):
    for stream, path in zip((sys.stdout, sys.stderr), files, strict=True):
        with path.open("ab") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
