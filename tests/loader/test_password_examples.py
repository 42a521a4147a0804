"""examples/node and examples/go, as real web servers."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support import ROOT, build_module, run
from support.servers import FAILURES, fetch, misbehaving

# A libcrypt that is the real one unless the password names a failure.
FAULTY = misbehaving(
    """
#include <crypt.h>
char *crypt_rn(const char *password, const char *setting, void *scratch, int size) {
  static int calls;
  if (calls++) abort(); /* It was not reset after the last password. */
  misbehave(password);
  if (!strcmp(password, "points outside")) return (char *)16;
  if (!strcmp(password, "refuses")) return NULL;
  if (!strcmp(password, "weakens")) setting = "$2b$04$......................";
  return crypt_r(password, setting, scratch);
}"""
)
LIES = {"points outside": "0x10", "refuses": "no hash", "weakens": "no hash"}
NODE = ["node", "server.js"]
HOSTS = {
    "node": ("node", NODE, "/hash"),
    "node-sync": ("node", NODE, "/hash-sync"),
    "go": ("go", ["./server"], "/"),
}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in "node", "go":
        shutil.copytree(ROOT / "examples" / name, folder / name)
        for goal in "clean", "all":
            run("make", goal, cwd=folder / name, env={"MAKEFLAGS": ""})
    glue = folder / "node/glue.o"
    build_module(folder / "faulty.c", FAULTY, glue, "-l:libcrypt.so", "--export=hash")
    return folder


@pytest.fixture(params=HOSTS)
def serving(request, examples, tmp_path):
    """Starts a host, and gives a function that posts a password, and its log."""
    name, command, path = HOSTS[request.param]
    log = tmp_path / "log"

    @contextmanager
    def start(*options):
        words = [*command, "--port=0", "--cost=4", *options]
        pipes = {"stdout": subprocess.PIPE, "text": True}
        with (
            log.open("w") as errors,
            subprocess.Popen(words, cwd=examples / name, stderr=errors, **pipes) as server,
        ):
            try:
                address = server.stdout.readline().strip()
                assert address.startswith("http://127.0.0.1:"), log.read_text()
                port = int(address.rpartition(":")[2])
                yield lambda password: fetch(port, path, password.encode()), log
                assert server.poll() is None
            finally:
                server.kill()

    return start


def assert_hashes(post, password):
    """The answer must be what the system's own libcrypt gives."""
    status, answer = post(password)
    assert status == 200
    assert re.fullmatch(r"\$2b\$04\$.{53}", answer)
    check = "print crypt($ARGV[0], $ARGV[1])"
    assert run("perl", "-e", check, "--", password, answer).stdout == answer


def test_many_clients_get_right_hashes(serving):
    passwords = ["", "pässwörd", "x" * 72, *map(str, range(20))]
    with serving("--time-limit=60") as (post, _), ThreadPoolExecutor(8) as clients:
        list(clients.map(lambda password: assert_hashes(post, password), passwords))
        assert post("same") != post("same")
        assert post("x" * 73)[0] == 400
        assert post("cut\0short")[0] == 400


def test_a_crash_or_a_lie_fails_one_request(serving, examples):
    with serving(f"--module={examples}/faulty.sfi", "--time-limit=60") as (post, log):
        for password, cause in (FAILURES | LIES).items():
            earlier = log.read_text()
            assert post(password) == (500, "")
            assert cause in log.read_text().removeprefix(earlier)
            assert_hashes(post, "next")
            assert_hashes(post, "and the next")


def test_an_endless_loop_fails_one_request(serving, examples):
    with serving(f"--module={examples}/faulty.sfi", "--time-limit=0.3") as (post, log):
        # More than Node.js has workers, so none may be lost.
        with ThreadPoolExecutor(5) as clients:
            answers = list(clients.map(post, ["loops"] * 4 + ["sleeps"]))
        assert set(answers) in ({(500, "")}, {(503, "")})
        assert log.read_text().count("time limit") >= 5
        # On a machine that stalls, a sound hash can miss so short a limit too.
        assert any(post("next")[0] == 200 for _ in range(10))


def javascript(examples, text, status=0):
    start = "const assert = require('node:assert'), { Bcrypt } = require('./bcrypt');"
    script = f"{start} (async () => {{ {text} }})().then(() => console.log('done'));"
    done = run("node", "--expose-gc", "-e", script, cwd=examples / "node", status=status)
    assert done.stdout == "done\n"


def test_the_addon_compares_and_refuses_bad_arguments(examples):
    text = """
        const bcrypt = new Bcrypt({ timeLimit: 60 }), hash = bcrypt.hashSync('a', 4);
        assert(bcrypt.compareSync('a', hash) && await bcrypt.compare('a', hash));
        assert(!bcrypt.compareSync('b', hash) && !await bcrypt.compare('b', hash));
        for (const password of [null, 1, Buffer.from('a'), 'a\\0'])
          await assert.rejects(bcrypt.hash(password, 4), TypeError);
        for (const cost of [3, 32, 4.5, '4']) assert.throws(() => bcrypt.hashSync('a', cost), RangeError);
        assert.throws(() => bcrypt.compareSync('a', '$1$salt$'), /not a bcrypt hash/);
        assert.throws(() => new Bcrypt({ module: 'absent.sfi' }), /absent.sfi.*No such file/);
        assert.throws(() => new Bcrypt({ module: 'bcrypt.js' }), /bcrypt.js/);
        assert.throws(() => new Bcrypt({ timeLimit: -1 }), { code: 'SFI_INVALID' });
        for (const handle of [{}, undefined, 1])
          assert.throws(() => require('./sandboxed.node').cryptSync(handle, 'a', hash), TypeError);
    """
    javascript(examples, text)


def test_the_addon_hashes_while_another_hash_loops(examples):
    """A cost of 31 takes days, in the real library."""
    text = """
        let hasEnded = false;
        const slow = new Bcrypt({ timeLimit: 3600 });
        slow.hash('a', 31).finally(() => hasEnded = true);
        assert(await slow.compare('a', slow.hashSync('a', 4)) && !hasEnded);
        await assert.rejects(new Bcrypt({ timeLimit: 0.05 }).hash('a', 31), { code: 'SFI_TIMEOUT' });
        // Node.js would wait for its workers before it exits.
        require('node:fs').writeSync(1, 'done\\n');
        process.kill(process.pid, 'SIGKILL');
    """
    javascript(examples, text, status=-9)


def test_the_addon_outlives_collections_and_worker_threads(examples):
    text = """
        const { Worker } = require('node:worker_threads'), { once } = require('node:events');
        const work = `const bcrypt = new (require('./bcrypt').Bcrypt)({ timeLimit: 60 });
            for (let count = 0; count < 8; count++) bcrypt.hash('a', 6);
            require('node:worker_threads').parentPort.postMessage(bcrypt.hashSync('a', 4));`;
        // Each is the addon's only user, and is ended with hashes in progress.
        for (let count = 0; count < 3; count++) {
          const worker = new Worker(work, { eval: true });
          assert.match((await once(worker, 'message'))[0], /^.2b.04/);
          await worker.terminate();
        }
        const addon = require('./sandboxed.node'), setting = '$2b$06$' + '.'.repeat(22);
        const hashes = Array.from({ length: 8 }, () => addon.crypt(addon.open('crypt.sfi', 60), 'a', setting));
        gc();
        assert.equal(new Set(await Promise.all(hashes)).size, 1);
    """
    javascript(examples, text)


def test_the_benchmarks_run(examples):
    node = run("node", "benchmark.js", "--rounds=1", "--costs=4", cwd=examples / "node")
    assert node.stdout.count("%") == 4
    assert run("./benchmark", "--rounds=1", cwd=examples / "go").stdout.count("%") == 2
