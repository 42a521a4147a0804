"""Forks again and again while two threads do a scene's work. Each child must be able to do it too."""

import contextlib
import faulthandler
import itertools
import os
import subprocess
import sys
import threading
import time
import traceback

import sfi

HANG_SECONDS = 60
CHILDREN = 40
scene, module, header, rules = sys.argv[1:]
IMPORTS = {"host_scale": sfi.constant(1)}


def load():
    return sfi.load(module, header=header, marshalling=rules, imports=IMPORTS)


def use(library):
    assert library.add(1, 2) == 3 and library.sum([1, 2], 2) == 3
    assert library.apply(lambda a, b: a * b, 2, 3) == 6
    library.find(b"abc", ord("b"))
    assert library.sfi.description is not None
    with contextlib.suppress(sfi.Fault):
        library.crash()


def first_load():
    return lambda: use(load()), lambda: use(load())


def cached_load():
    load()
    return first_load()


def pool():
    library, pool, keys = load(), sfi.Pool(3, imports=IMPORTS, timeout=100), itertools.count()

    def serve(key):
        with library.sfi.lease(pool, str(key)) as tenant:
            use(tenant)

    def serve_all():
        for key in range(4):
            serve(key)
        with contextlib.ExitStack() as leases:
            for key in "abc":
                leases.enter_context(library.sfi.lease(pool, key))

    def work():
        # Two threads may meet in one key's domain.
        with contextlib.suppress(sfi.Error):
            serve(next(keys) % 4)

    return work, serve_all


def stubs():
    """The threads take the stubs' locks, and are seldom in the domain."""
    library = load()

    def work():
        with contextlib.suppress(sfi.Busy):
            library.find(b"abc", ord("b"))
        vars(library).pop("sum", None)
        assert library.sum is not None

    return work, work


def spawning():
    """Most ways to start a program run none of `fork`'s handlers, and share the parent's memory."""
    library, region = load(), sfi.Region(1)
    library.sfi.domain.share(region, "rw")

    def work():
        subprocess.run(["true"], check=True)
        os.waitpid(os.posix_spawnp("true", ["true"], os.environ), 0)
        use(load())

    return work, lambda: use(library)


def repeat(work):
    while not is_done:
        work()


def fail(_):
    traceback.print_exc()
    os._exit(1)


work, child_s_work = globals()[scene]()
is_done, threading.excepthook = False, fail
sys.setswitchinterval(1e-5)
threads = [threading.Thread(target=repeat, args=[work], daemon=True) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(CHILDREN):
    time.sleep(0.001)
    if (child := os.fork()) == 0:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            child_s_work()
        except BaseException as error:  # noqa: BLE001
            fail(error)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
is_done = True
for thread in threads:
    thread.join()
