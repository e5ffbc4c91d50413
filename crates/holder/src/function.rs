//! What the NVMe driver needs of the machine.

use std::io;
use std::time::{Duration, Instant};

use byway_nvme::memory::Span;

/// A PCI function, and the clock that its timeouts run by.
pub trait Function {
    /// Its vendor and device ids.
    fn ids(&self) -> (u16, u16);

    /// Reads a register in the first page of BAR0.
    fn read(&self, register: u64) -> u32;

    /// Writes such a register, after every earlier store to memory.
    fn write(&self, register: u64, value: u32);

    /// Maps the first `len` bytes of BAR0, for the doorbells.
    fn map_bar(&self, len: usize) -> io::Result<Span>;

    /// Where BAR0 lies in the descriptor that the daemon maps.
    fn bar_offset(&self) -> u64;

    /// Pins `memory`, which starts a page, and returns the IOVA at which the function may use it.
    fn map(&mut self, memory: Span) -> io::Result<u64>;

    /// Turns on bus mastering, and one interrupt.
    fn enable(&mut self) -> io::Result<()>;

    /// Turns both off and resets the function, for a controller that ignores its registers.
    fn reset(&mut self);

    /// The time.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Lets time pass.
    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}
