//! Functions that wait for something else, such as a network service, for many requests at once.

use std::cell::RefCell;
use std::io;

use futures_util::future::join_all;

use crate::{Data, Function, Geometry, Transfer};

/// A function whose methods are async. Each passes its request on unless you write your own.
///
/// The requests of a batch, which is all that were waiting when it began, run concurrently on one
/// thread. [`Async`] makes it a [`Function`].
#[allow(async_fn_in_trait, reason = "the futures never leave their thread")]
pub trait AsyncFunction: Send {
    /// Fills `buf` from `offset`.
    async fn read(&self, below: &Below<'_>, buf: &mut [u8], offset: u64) -> io::Result<()> {
        below.read(buf, offset)
    }

    /// Writes all of `data` at `offset`. The write must survive this process's death once it returns.
    async fn write(&self, below: &Below<'_>, data: &[u8], offset: u64) -> io::Result<()> {
        below.write(data, offset)
    }

    /// Makes every earlier write survive a power cut.
    async fn flush(&self, below: &Below<'_>) -> io::Result<()> {
        below.flush()
    }
}

/// The disk that an [`AsyncFunction`] is built on. Its calls block.
pub struct Below<'a>(RefCell<&'a mut dyn Function>);

impl Below<'_> {
    /// See [`Function::read`].
    pub fn read(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.borrow_mut().read(buf, offset)
    }

    /// See [`Function::write`].
    pub fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.0.borrow_mut().write(data, offset)
    }

    /// See [`Function::flush`].
    pub fn flush(&self) -> io::Result<()> {
        self.0.borrow_mut().flush()
    }
}

/// An [`AsyncFunction`] on a tokio runtime of its own, which runs only while there are requests.
///
/// ```no_run
/// use std::{io, time::Duration};
/// use byway_functions::{Async, AsyncFunction, Below, run_function};
///
/// struct SlowWrites;
///
/// impl AsyncFunction for SlowWrites {
///     async fn write(&self, below: &Below<'_>, data: &[u8], offset: u64) -> io::Result<()> {
///         tokio::time::sleep(Duration::from_millis(5)).await;
///         below.write(data, offset)
///     }
/// }
///
/// run_function(|disk| Ok(Box::new(Async::new(disk, async { Ok(SlowWrites) })?)))
/// # .unwrap();
/// ```
pub struct Async<F> {
    function: F,
    below: Box<dyn Function>,
    runtime: tokio::runtime::Runtime,
}

impl<F: AsyncFunction> Async<F> {
    /// Builds on `below` the function that `start` makes. That is the place to open its connections.
    pub fn new(
        below: Box<dyn Function>,
        start: impl Future<Output = io::Result<F>>,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { function: runtime.block_on(start)?, below, runtime })
    }

    fn run<T>(&mut self, action: impl AsyncFnOnce(&F, &Below<'_>) -> T) -> T {
        self.runtime.block_on(action(&self.function, &Below(RefCell::new(&mut *self.below))))
    }
}

impl<F: AsyncFunction> Function for Async<F> {
    fn size(&self) -> u64 {
        self.below.size()
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.run(async |function, below| function.read(below, buf, offset).await)
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        self.run(async |function, below| function.write(below, data, offset).await)
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        self.run(async |function, below| {
            let serve = async |Transfer { offset, data, result }: &mut Transfer<'_>| {
                *result = match data {
                    Data::Read(buf) => function.read(below, buf, *offset).await,
                    Data::Write(data) => function.write(below, data, *offset).await,
                };
            };
            join_all(batch.iter_mut().map(&serve)).await;
        });
    }

    fn flush(&mut self) -> io::Result<()> {
        self.run(async |function, below| function.flush(below).await)
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        Some(&mut *self.below)
    }

    fn geometry(&self) -> Geometry {
        self.below.geometry()
    }
}
