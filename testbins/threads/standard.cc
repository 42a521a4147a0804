// The C++ library's threads, with exceptions thrown on several at once.
// @link: -lstdc++ -lm
// @flags: -std=c++20
#include <atomic>
#include <barrier>
#include <condition_variable>
#include <future>
#include <iostream>
#include <mutex>
#include <queue>
#include <string>
#include <thread>
#include <vector>

static std::atomic<int> destroyed;

struct Tally {
    std::string text;
    ~Tally() { destroyed += text.size(); }
};

static long sum_of_odd(int count) {
    thread_local Tally tally;
    long sum = 0;
    for (int i = 0; i < count; i++) try {
            if (i % 2) throw std::runtime_error(std::to_string(i));
        } catch (const std::exception &error) {
            sum += std::stol(error.what());
            tally.text += '.';
        }
    return sum;
}

int main() {
    std::vector<std::future<long>> sums;
    for (int i = 1; i <= 4; i++) sums.push_back(std::async(std::launch::async, sum_of_odd, 100 * i));
    for (auto &sum : sums) std::cout << sum.get() << '\n';
    sums.clear();
    try {
        std::async(std::launch::async, [] { throw std::out_of_range("from a thread"); }).get();
    } catch (const std::out_of_range &error) {
        std::cout << error.what() << '\n';
    }

    std::mutex mutex;
    std::condition_variable filled;
    std::queue<int> queue;
    std::atomic<long> total = 0;
    std::atomic<bool> is_open = false;
    std::barrier finish(3);
    {
        std::vector<std::jthread> consumers;
        for (int i = 0; i < 3; i++)
            consumers.emplace_back([&] {
                is_open.wait(false);
                for (;;) {
                    std::unique_lock lock(mutex);
                    filled.wait(lock, [&] { return !queue.empty(); });
                    if (!queue.front()) break;
                    total += queue.front();
                    queue.pop();
                }
                finish.arrive_and_wait();
            });
        is_open = true;
        is_open.notify_all();
        for (int i = 2000; i >= 0; i--) {
            std::scoped_lock lock(mutex);
            queue.push(i);
            filled.notify_all();
        }
    }
    std::promise<void> unkept;
    bool is_late = unkept.get_future().wait_for(std::chrono::milliseconds(2)) == std::future_status::timeout;
    std::cout << total << ' ' << destroyed << ' ' << is_late << ' ' << (std::thread::hardware_concurrency() > 0) << '\n';
}
