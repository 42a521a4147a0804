// Fibers whose stacks come from malloc and from mmap, switched by the library's own assembly.
// @link: -lboost_context -lstdc++ -lm
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <stdexcept>
#include <utility>

namespace context = boost::context;

struct Noisy {
    ~Noisy() { std::puts("unwound"); }
};

template <class Allocator> static void count_with(Allocator allocator) {
    long value = 0;
    context::fiber source(std::allocator_arg, allocator, [&](context::fiber &&caller) {
        Noisy noisy;
        for (long previous = 1;; previous = std::exchange(value, value + previous)) {
            try {
                if (value % 2) throw std::runtime_error("odd");
            } catch (const std::runtime_error &error) {
                std::printf("%s ", error.what());
            }
            caller = std::move(caller).resume();
        }
        return std::move(caller);
    });
    for (int i = 0; i < 12; i++) {
        source = std::move(source).resume();
        std::printf("%ld\n", value);
    }
}

int main() {
    count_with(context::fixedsize_stack());
    count_with(context::protected_fixedsize_stack());
}
