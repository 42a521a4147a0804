"""Runs the named modules of CPython's own tests, and prints what came of each test, as JSON."""

import json
import signal
import sys
import unittest
from pathlib import Path

from test import support

# These are the switches that the suite has for WebAssembly, which lacks the same things as a domain.
support.has_subprocess_support = support.has_fork_support = support.has_socket_support = False
support.use_resources, support.verbose = [], 0
del signal.alarm, signal.setitimer


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


report, *names = sys.argv[1:]
result = Outcomes()
for name in names:
    unittest.defaultTestLoader.loadTestsFromName(f"test.test_{name}").run(result)
failed = {test.id(): text for test, text in result.errors + result.failures}
Path(report).write_text(json.dumps({"passed": sorted(result.passed), "failed": failed}))
