//! Storage functions on the device: loading them, and the commands that run them.

use std::collections::HashMap;
use std::io;

use byway_bpf_chains::chain::{self, MAX_RESULT_BYTES};
use byway_bpf_chains::{Function, Request};
use byway_nvme::chain::{self as wire, FILE_BYTES, INLINE_BYTES};
use byway_nvme::memory::View;
use byway_nvme::spec::{Command, Completion, Status};
use byway_nvme::vendor::Handle;

use crate::command::{self, Failure};
use crate::host::{Driver, iova};
use crate::session::Session;

/// The functions that a session's controller has, each with a test of whether it is still wanted.
#[derive(Default)]
pub(crate) struct Loaded(HashMap<u32, Box<dyn Fn() -> bool + Send + Sync>>);

impl std::fmt::Debug for Loaded {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_set().entries(self.0.keys()).finish()
    }
}

impl Session {
    /// Has the device compile a function, unless it has already.
    #[cold]
    pub fn load(&self, function: &Function) -> Result<(), Failure> {
        let image = function.image().filter(|_| self.is_alive()).ok_or(Failure::Gone)?;
        let loaded = &mut self.functions.lock().0;
        if loaded.contains_key(&function.id()) {
            return Ok(());
        }
        let sent = self.with_driver(|driver| {
            for (id, _) in loaded.extract_if(|_, is_wanted| !is_wanted()) {
                driver.admin(&Command { cdw11: id, ..Command::new(wire::UNLOAD, 0) })?;
            }
            send(driver, function.id(), &image.encode())
        });
        sent.map_err(|error| if self.is_alive() { Failure::Io(error) } else { Failure::Gone })?;
        loaded.insert(function.id(), Box::new(function.liveness()));
        Ok(())
    }
}

fn send(driver: &mut Driver, id: u32, image: &[u8]) -> io::Result<()> {
    let (memory, len) = (driver.link.allocate(image.len())?, image.len() as u32);
    memory.view().copy_from(image);
    let command = Command { cdw10: len, cdw11: id, ..Command::new(wire::LOAD, 0) };
    let loaded = driver.admin(&command.with_buffer(iova(&memory), len));
    driver.link.unmap(&memory)?;
    loaded.map(drop).map_err(|error| match error.downcast::<Status>() {
        Ok(wire::FUNCTION_LIMIT) => io::Error::new(
            io::ErrorKind::QuotaExceeded,
            "the daemon's limit on storage functions is reached",
        ),
        Ok(status) => io::Error::other(format!("the daemon refused the function: {status}")),
        Err(error) => error,
    })
}

/// The least buffer that carries a request and so many other files to the device.
#[inline]
pub fn request_bytes(request: Request<'_>, others: usize) -> usize {
    others * FILE_BYTES + request.input.len()
}

/// The command for a checked request on `file` and `others`, which puts its result in `buffer`.
/// That must have at least [`request_bytes`].
#[inline]
pub fn command(
    (file, others): (Handle, &[Handle]),
    request: Request<'_>,
    buffer: View<'_>,
    room: usize,
) -> Command {
    for (index, other) in others.iter().enumerate() {
        buffer.slice(index * FILE_BYTES, FILE_BYTES).copy_from(&wire::encode_file(*other));
    }
    let (input, mut inline) = (request.input, [0; INLINE_BYTES]);
    match inline.get_mut(..input.len()) {
        Some(inline) => inline.copy_from_slice(input),
        None => buffer.slice(others.len() * FILE_BYTES, input.len()).copy_from(input),
    }
    let run = wire::Run {
        file,
        others: others.len() as u8,
        function: request.function.id(),
        offset: request.first.offset,
        len: request.first.len as u32,
        input_len: input.len() as u16,
        room: room.min(MAX_RESULT_BYTES) as u32,
        inline,
    };
    run.encode().with_buffer(buffer.as_ptr().addr() as u64, buffer.len() as u32)
}

/// The length of a chain's result.
#[inline]
pub fn outcome(completion: &Completion, function: &Function) -> Result<usize, Failure> {
    match completion.status() {
        wire::FAILED => {
            Err(Failure::Io(function.explain(chain::Failure::decode(completion.result))))
        }
        wire::NO_ROOM => Err(Failure::Io(Request::no_room(completion.result as usize))),
        wire::ABORTED => Err(Failure::Gone),
        _ => command::outcome(completion),
    }
}
