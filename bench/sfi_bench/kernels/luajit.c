// The interpreter alone: a domain cannot make code, so neither side compiles any.
// @link: -lluajit-5.1 -lm
// @package: libluajit-5.1-dev
// @flags: -I/usr/include/luajit-2.1
#include <lauxlib.h>
#include <luajit.h>
#include <lualib.h>

#include "kernel.h"

static lua_State *lua;

static void start(void) {
    lua = luaL_newstate();
    luaL_openlibs(lua);
    CHECK(luaJIT_setmode(lua, 0, LUAJIT_MODE_ENGINE | LUAJIT_MODE_OFF));
    lua_pushinteger(lua, scale), lua_setglobal(lua, "scale");
}

static uint64_t evaluate(const char *script) {
    CHECK(luaL_dostring(lua, script) == 0);
    uint64_t result = lua_tonumber(lua, -1);
    lua_settop(lua, 0);
    lua_gc(lua, LUA_GCCOLLECT, 0);
    return result;
}

KERNEL(calls, start) {
    return evaluate("local function hanoi(n, a, b, c)\n"
                    "  if n == 0 then return 0 end\n"
                    "  return hanoi(n - 1, a, c, b) + 1 + hanoi(n - 1, c, b, a)\n"
                    "end\n"
                    "local moves = 0\n"
                    "for i = 1, scale do moves = moves + hanoi(14, 1, 2, 3) end\n"
                    "return moves");
}

KERNEL(loops, start) {
    return evaluate("local limit, composite, sum = 20000 * scale, {}, 0\n"
                    "for n = 1, limit do composite[n] = false end\n"
                    "for n = 2, limit do\n"
                    "  if not composite[n] then\n"
                    "    sum = (sum + n * n) % 1000003\n"
                    "    for multiple = 2 * n, limit, n do composite[multiple] = true end\n"
                    "  end\n"
                    "end\n"
                    "return sum");
}
