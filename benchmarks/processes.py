"""Every measurement has a fresh process, so that none inherits another's memory or its tuning."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context


def call(name, *arguments):
    module, function = name.split(".")
    return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def alone(name, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(call, name, *arguments).result()
