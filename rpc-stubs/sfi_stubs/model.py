"""`sfi.stubs.model`, under the name that stored stubs import."""

from sfi.stubs.model import *
