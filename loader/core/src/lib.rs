//! Runs a verified module in its domain, and gets control back.
//!
//! `docs/glossary.md` has the words that users know, such as *domain*, *guard* and *arbiter*. These are the core's own:
//!
//! - A *legal target* is an instruction that the verifier lets a branch reach. The *target map* has a byte for each.
//! - A *return site* is one that, with threads, only a return may reach. It takes its stack pointer from `%r11`.
//! - A *gate* is an entry of the jump table, with the code that it leads to. An *entry stub* is the way in for a call.
//! - A *window* is part of a domain that others can write, and a *view* is the host's direct access to domain memory.
//! - A *tick* is a regular wake signal, at which a call runs the host's *poll* function.
//!
//! # The invariants
//!
//! The verifier shows that a module stays in its domain, if it is entered rightly. This crate keeps the other half:
//!
//! 1. **Each way in is at a legal target**, with `%gs` holding the domain's base and the stack pointer in the domain.
//! 2. **Each way out is through a gate** that trusts no register, and leads back to the host's own stack and state.
//! 3. **Nothing of the host's goes in.** Every register is an argument, zero, an address in the domain, or the module's own.
//! 4. **The host always gets control back**, with an error that says why.
//!
//! It relies on `sfi-memory` for what is mapped, and on `sfi-os` to have its signal handlers in front and on an alternate
//! stack. It asks of `sfi-guest` that one host thread at a time uses an [`Instance`](instance::Instance). It trusts the
//! arbiter's rules for what a module is granted, but checks again each address that the arbiter leaves for the module.
//!
//! # The argument
//!
//! There are four ways in, and they all end in `arch/x86_64/gates.s`, which sets `%gs` and clears or restores the
//! registers (1, 3).
//!
//! | way in | where it goes | checked in |
//! |---|---|---|
//! | a call | an export, which a `Function` can only be made from | `call` |
//! | the return from an import | a word of the module's stack, looked up in the target map | `gates.s` |
//! | the return from a system call | an address that the arbiter left, looked up likewise | `syscall_gate` |
//! | the end of a pause | where the signal found it, which only the host has held | `syscall_gate` |
//!
//! A module can leave only by its jump table, or by a signal. Each gate first takes the host's stack pointer from a word at
//! `%fs` that no module can name. A signal's handler redirects the thread to a gate (2), but for three expected faults after
//! which the thread goes on (`signals`). One is of the *lazy pages*: the x87 state and the floating-point modes cost too much
//! to swap on each crossing, so the code that can reach them is unexecutable until it is first run into (`crossing`).
//!
//! A fault raises a signal. Past a time limit the watchdog sends a *wake signal*, again and again. In the module's code that
//! *pauses* the thread, by sending it to the system call gate. In a blocked system call it breaks the call. Both lead to
//! a *checkpoint*, as does each return from the host's code, and a checkpoint ends a call that is overdue (4).
//!
//! # Three paths to follow
//!
//! - **A call.** `Instance::call` in `call` picks the quick or the careful way. `arch::cross` pushes a `CallFrame` and
//!   calls `enter_integers` in `gates.s`, which moves to the module's stack and calls the export. That returns to entry 0
//!   of the jump table (`GateArea::build` in `arch::gates`), which takes the host's stack back. `settle` does what is left.
//! - **A fault.** `on_fault` in `signals` keeps a `Trap`, sets `STOPPED` and sends the thread to entry 0, so the call
//!   returns as usual. `settle` sees the flag, and `stop_error` in `stop` makes the report.
//! - **A system call.** Entry 1 leads to the label `syscall` in `gates.s`, which saves every register and calls `on_syscall`
//!   in `syscall_gate`. That has the [`Kernel`](instance::Kernel) serve it, checks the way back, and returns to the gate.
//!   The `Kernel` is the arbiter in `sfi-linux`, which first passes the call through the host's wrappers in `sfi-guest`.
//!
//! # The modules
//!
//! Each uses only those in earlier rows, or earlier in its own.
//!
//! | module | job |
//! |---|---|
//! | `settings` | what the host chose |
//! | `context` | all that the gates read or write |
//! | `arch` | the gates' code, registers and floating-point state |
//! | `host` | a host thread's state: signal masks, time limits and coroutines |
//! | `threads`, `debugger` | what a domain's threads share, and the trait for backtraces |
//! | `instance`, `owned` | one thread of a domain, and the traits for system calls and the jump table |
//! | `stop`, `crossing`, `loan` | stopping, what each way in and out must do, and entering again during a call |
//! | `call`, `import_gate`, `syscall_gate`, `signals` | the ways in and out |
//! | `thread_life`, `lifecycle` | starting and ending threads, and making and resetting a domain |

#![deny(unsafe_code, clippy::disallowed_types, clippy::undocumented_unsafe_blocks)]

#[allow(unsafe_code)]
pub mod arch;
#[allow(unsafe_code)]
pub mod call;
#[allow(unsafe_code)]
pub mod context;
mod crossing;
pub mod debugger;
#[allow(unsafe_code)]
pub mod host;
mod import_gate;
#[allow(unsafe_code)]
pub mod instance;
pub mod lifecycle;
#[allow(unsafe_code)]
pub mod loan;
#[allow(unsafe_code)]
pub mod owned;
pub mod settings;
#[allow(unsafe_code)]
pub mod signals;
mod stop;
#[allow(unsafe_code)]
mod syscall_gate;
pub mod thread_life;
pub mod threads;
