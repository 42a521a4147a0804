namespace space {
__attribute__((noipa)) void thrower(int value) { throw value; }
}

extern "C" long uncaught() { return space::thrower(1), 0; }
