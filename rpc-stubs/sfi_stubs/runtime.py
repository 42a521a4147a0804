"""`sfi.stubs.runtime`, under the name that stored stubs import."""

from sfi.stubs.runtime import *
