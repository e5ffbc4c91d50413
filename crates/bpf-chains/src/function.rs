//! A storage function, as the application that wrote it holds it.

use std::cell::Cell;
use std::fmt;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::chain::{Chain, Failure, INTERFACE, MAX_FILES, MAX_READ_BYTES, Read, SCRATCH_BYTES};
use crate::{Engine, Fault, Image, Invalid, Linked, Program, SourceLine};

/// A linked and validated storage function. Clones are cheap, and serve any file and thread.
#[derive(Clone)]
pub struct Function(Arc<Shared>);

struct Shared {
    id: u32,
    linked: Linked,
    program: Arc<Program>,
    /// The error message for a return value other than 0, if the function is a shipped one.
    message: Option<&'static str>,
    in_kernel: bool,
    /// For chains that run in this process.
    engine: OnceLock<Box<dyn Engine>>,
}

/// One chain to run.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The function to call on each hop.
    pub function: &'a Function,
    /// The read whose data the first call gets. It may be empty.
    pub first: Read,
    /// The start of the scratch page.
    pub input: &'a [u8],
}

/// A file on which chains run.
pub trait RunChain {
    /// Runs a chain, writes its result to `output` and returns the result's length.
    ///
    /// A chain that fails gives an error of kind `InvalidData` that holds a [`ChainError`].
    fn run_chain(&self, request: Request<'_>, output: &mut [u8]) -> io::Result<usize>;
}

/// Runs the function in this process, with one `pread` for each read.
impl RunChain for std::fs::File {
    fn run_chain(&self, request: Request<'_>, output: &mut [u8]) -> io::Result<usize> {
        request.run_with(output, |buffer, offset| self.read_at(buffer, offset))
    }
}

/// A chain that ended without a result.
#[derive(Clone, Debug)]
pub struct ChainError {
    /// The function's name.
    pub function: String,
    /// What happened.
    pub failure: Failure,
    /// Where a fault happened, if the object was compiled with `-g`.
    pub source: Option<SourceLine>,
    message: Option<&'static str>,
}

impl std::error::Error for ChainError {}

impl fmt::Display for ChainError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.failure, self.message) {
            (Failure::Returned(_), Some(message)) => f.write_str(message),
            _ => f.write_str(&describe(&self.function, self.failure, self.source.as_ref())),
        }
    }
}

fn describe(function: &str, problem: impl fmt::Display, source: Option<&SourceLine>) -> String {
    match source {
        Some(source) => format!("{function}: {problem}, at {source}"),
        None => format!("{function}: {problem}"),
    }
}

fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, error)
}

impl Shared {
    fn link(object: &[u8]) -> io::Result<Self> {
        static LINKED: AtomicU32 = AtomicU32::new(0);
        let linked = Linked::new(object, INTERFACE).map_err(invalid)?;
        let program = Program::validate(&linked.image, INTERFACE).map_err(|error| {
            let source = match error {
                Invalid::Instruction { instruction, .. } => linked.source(instruction),
                _ => None,
            };
            invalid(describe(&linked.name, error, source))
        })?;
        let id = LINKED.fetch_update(Relaxed, Relaxed, |id| id.checked_add(1));
        Ok(Self {
            id: id.map_err(|_| invalid("this process has linked too many functions"))?,
            linked,
            program,
            message: None,
            in_kernel: false,
            engine: OnceLock::new(),
        })
    }
}

impl Function {
    /// Links and validates an object from `clang -target bpf`.
    pub fn link(object: &[u8]) -> io::Result<Self> {
        Ok(Self(Arc::new(Shared::link(object)?)))
    }

    /// Like [`Function::link`], but has the kernel verify the object and run each hop, with this
    /// process's privileges. That needs `CAP_BPF`. The daemon never sees such a function.
    #[cfg(feature = "kernel")]
    pub fn link_in_kernel(object: &[u8]) -> io::Result<Self> {
        let function = Shared::link(object)?;
        let engine: Box<dyn Engine> =
            Box::new(crate::Kernel::new(object, function.program.clone())?);
        Ok(Self(Arc::new(Shared { in_kernel: true, engine: engine.into(), ..function })))
    }

    /// One of the objects in `programs`, whose failures all have one message.
    pub(crate) fn shipped(object: &[u8], message: &'static str) -> Self {
        let function = Shared::link(object).expect("the shipped objects are valid");
        Self(Arc::new(Shared { message: Some(message), ..function }))
    }

    /// A chain that starts by reading `len` bytes at `offset`, with `input` in its scratch page.
    #[inline]
    pub fn request<'a>(&'a self, offset: u64, len: usize, input: &'a [u8]) -> Request<'a> {
        Request { function: self, first: Read { offset, len: len as u64 }, input }
    }

    /// The name of the entry point.
    pub fn name(&self) -> &str {
        &self.0.linked.name
    }

    /// A number that no other function of this process has.
    #[inline]
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// A test of whether any clone of the function is left, which does not keep it alive.
    pub fn liveness(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let weak = Arc::downgrade(&self.0);
        move || weak.strong_count() > 0
    }

    /// What a device needs to run the function, unless the kernel is to run it.
    #[inline]
    pub fn image(&self) -> Option<&Image> {
        (!self.0.in_kernel).then_some(&self.0.linked.image)
    }

    /// The validated program.
    pub fn program(&self) -> &Arc<Program> {
        &self.0.program
    }

    /// The error for a failure of this function, wherever it ran.
    pub fn explain(&self, failure: Failure) -> io::Error {
        let source = match failure {
            Failure::Fault(Fault { instruction, .. }) if !self.0.in_kernel => {
                self.0.linked.source(instruction).cloned()
            }
            _ => None,
        };
        let (function, message) = (self.name().to_owned(), self.0.message);
        let error = ChainError { function, failure, source, message };
        io::Error::new(io::ErrorKind::InvalidData, error)
    }

    /// Whether a chain can start in this process without waiting for the compiler.
    #[inline]
    pub fn is_prepared(&self) -> bool {
        self.0.engine.get().is_some()
    }

    /// Compiles it for this process, as its first chain here would.
    pub fn prepare(&self) -> io::Result<()> {
        self.engine().map(drop)
    }

    fn engine(&self) -> io::Result<&dyn Engine> {
        if let Some(engine) = self.0.engine.get() {
            return Ok(&**engine);
        }
        #[cfg(feature = "engine")]
        let engine = crate::Compiled::new(self.0.program.clone())?;
        #[cfg(not(feature = "engine"))]
        let engine = crate::Interpreter::new(self.0.program.clone());
        Ok(&**self.0.engine.get_or_init(|| Box::new(engine)))
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("name", &self.name()).finish_non_exhaustive()
    }
}

impl Request<'_> {
    /// Refuses a request that is past the limits of a chain.
    #[inline]
    pub fn check(&self) -> io::Result<()> {
        if Chain::accepts(self.first, self.input.len()) {
            return Ok(());
        }
        Err(invalid(format!(
            "a chain takes at most {SCRATCH_BYTES} bytes of input, and a first read of at most \
             {MAX_READ_BYTES} bytes below offset 2^63"
        )))
    }

    /// Refuses more files than a chain can have.
    #[inline]
    pub fn check_files(files: usize) -> io::Result<()> {
        if (1..=MAX_FILES).contains(&files) {
            return Ok(());
        }
        Err(invalid(format!("a chain takes 1 to {MAX_FILES} files, not {files}")))
    }

    /// The error for a result of `len` bytes that the caller left no room for.
    pub fn no_room(len: usize) -> io::Error {
        invalid(format!("the chain's result has {len} bytes, which is more than its buffer"))
    }

    /// Runs the chain in this process. `read_at` reads as `pread` does.
    pub fn run_with(
        self,
        output: &mut [u8],
        mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.run_across(1, output, |_, buffer, offset| read_at(buffer, offset))
    }

    /// Like [`Request::run_with`], on so many files. `read_at` is first told which to read.
    pub fn run_across(
        self,
        files: usize,
        output: &mut [u8],
        read_at: impl FnMut(usize, &mut [u8], u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.check().and(Self::check_files(files))?;
        let function = self.function;
        let engine = function.engine()?;
        thread_local! {
            /// The chain that this thread ran last, whose arena the next reuses.
            static LAST: Cell<Option<Box<Chain>>> = const { Cell::new(None) };
        }
        let last = LAST.try_with(Cell::take).ok().flatten();
        let mut chain = last.unwrap_or_else(|| Chain::new(function.program()).into());
        chain.assign(function.program());
        let input = chain.start_across(files, self.first, self.input.len());
        input.expect("the request was checked").copy_from_slice(self.input);
        let outcome = chain.finish(engine, read_at).and_then(|outcome| {
            let result = outcome.map_err(|failure| function.explain(failure))?;
            let output = output.get_mut(..result.len());
            output.ok_or_else(|| Self::no_room(result.len()))?.copy_from_slice(result);
            Ok(result.len())
        });
        let _ = LAST.try_with(|last| last.set(Some(chain)));
        outcome
    }
}
