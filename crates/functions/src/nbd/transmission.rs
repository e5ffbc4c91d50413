//! The transmission phase of the NBD protocol: many requests in flight, and replies in any order.

use std::io;

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::socket::{Socket, protocol_error};

/// The most requests in flight. The replies to that many writes fit any socket's buffer.
const DEPTH: usize = 64;

const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY: u32 = 0x6744_6698;
const STRUCTURED_REPLY: u32 = 0x668e_33ef;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_WRITE_ZEROES: u16 = 6;
const CMD_BLOCK_STATUS: u16 = 7;
const CMD_FLAG_NO_HOLE: u16 = 1 << 1;
const CMD_FLAG_REQ_ONE: u16 = 1 << 3;

const REPLY_FLAG_DONE: u16 = 1;
const REPLY_NONE: u16 = 0;
const REPLY_OFFSET_DATA: u16 = 1;
const REPLY_OFFSET_HOLE: u16 = 2;
const REPLY_BLOCK_STATUS: u16 = 5;
const REPLY_ERROR: u16 = 1 << 15;
const STATE_ZERO: u32 = 1 << 1;

pub(super) enum Command<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
    WriteZeroes {
        len: u32,
        may_deallocate: bool,
    },
    Flush,
    /// Finds how many of `len` bytes, from the first on, the server knows to be zeros.
    BlockStatus {
        len: u32,
        zeros: &'a mut u64,
    },
}

/// A command, and its offset in the export.
pub(super) type Request<'a> = (u64, Command<'a>);

/// How far the reply to one request has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    bytes_read: usize,
    /// NBD's error numbers are Linux's.
    errno: Option<i32>,
    is_done: bool,
}

fn send_header(
    socket: &mut Socket,
    [flags, kind]: [u16; 2],
    cookie: u64,
    offset: u64,
    len: u32,
) -> io::Result<()> {
    socket.send(&[
        &REQUEST_MAGIC.to_be_bytes(),
        [flags, kind].map(u16::to_be_bytes).as_flattened(),
        [cookie, offset].map(u64::to_be_bytes).as_flattened(),
        &len.to_be_bytes(),
    ])
}

pub(super) fn disconnect(socket: &mut Socket) -> io::Result<()> {
    send_header(socket, [0, CMD_DISC], 0, 0, 0)?;
    socket.flush()
}

/// Serves the requests in any order. It fails if any does.
pub(super) fn run(socket: &mut Socket, requests: &mut [Request<'_>]) -> io::Result<()> {
    // A server that is sending a read's data may not be receiving, so no payload may follow a read.
    requests.sort_by_key(|(_, command)| matches!(command, Command::Read(_)));
    for window in requests.chunks_mut(DEPTH) {
        // After an error in the stream itself, no later reply could be told from data.
        if let Some(errno) = exchange(socket, window).inspect_err(|_| socket.shut_down())? {
            return Err(io::Error::from_raw_os_error(errno));
        }
    }
    Ok(())
}

/// Sends every request, and takes every reply. Returns the first error that the server reported.
fn exchange(socket: &mut Socket, requests: &mut [Request<'_>]) -> io::Result<Option<i32>> {
    for (cookie, (offset, command)) in (0..).zip(&*requests) {
        let (kind, len) = match *command {
            Command::Read(ref buf) => ([0, CMD_READ], buf.len() as u32),
            Command::Write(data) => ([0, CMD_WRITE], data.len() as u32),
            Command::WriteZeroes { len, may_deallocate: true } => ([0, CMD_WRITE_ZEROES], len),
            Command::WriteZeroes { len, .. } => ([CMD_FLAG_NO_HOLE, CMD_WRITE_ZEROES], len),
            Command::Flush => ([0, CMD_FLUSH], 0),
            Command::BlockStatus { len, .. } => ([CMD_FLAG_REQ_ONE, CMD_BLOCK_STATUS], len),
        };
        send_header(socket, kind, cookie, *offset, len)?;
        if let Command::Write(data) = command {
            socket.send(&[data])?;
        }
    }
    let mut all = vec![Progress::default(); requests.len()];
    while all.iter().any(|progress| !progress.is_done) {
        let ([magic, word], cookie) = (socket.receive::<[U32; 2]>()?, socket.receive::<U64>()?);
        let index = cookie.get() as usize;
        let progress = all.get_mut(index).filter(|it| !it.is_done).ok_or_else(protocol_error)?;
        let (request, word) = (&mut requests[index], word.get());
        match (magic.get(), &mut request.1) {
            (SIMPLE_REPLY, _) if word != 0 => progress.errno = Some(word as i32),
            (SIMPLE_REPLY, Command::Read(buf)) => {
                socket.receive_into(buf)?;
                progress.bytes_read = buf.len();
            }
            (SIMPLE_REPLY, _) => {}
            (STRUCTURED_REPLY, _) => receive_chunk(socket, word as u16, request, progress)?,
            _ => return Err(protocol_error()),
        }
        progress.is_done = magic == SIMPLE_REPLY || (word >> 16) as u16 & REPLY_FLAG_DONE != 0;
        if let (Command::Read(buf), true, None) = (&request.1, progress.is_done, progress.errno)
            && progress.bytes_read != buf.len()
        {
            return Err(protocol_error());
        }
    }
    Ok(all.iter().find_map(|progress| progress.errno))
}

/// Takes the rest of one chunk of a structured reply.
fn receive_chunk(
    socket: &mut Socket,
    kind: u16,
    (start, command): &mut Request<'_>,
    progress: &mut Progress,
) -> io::Result<()> {
    let len = socket.receive::<U32>()?.get();
    match (kind, command) {
        (REPLY_NONE, _) if len == 0 => {}
        (REPLY_OFFSET_DATA, Command::Read(buf)) if len >= 8 => {
            let part = part_of(buf, *start, socket.receive()?, len - 8)?;
            socket.receive_into(part)?;
            progress.bytes_read += part.len();
        }
        (REPLY_OFFSET_HOLE, Command::Read(buf)) if len == 12 => {
            let part = part_of(buf, *start, socket.receive()?, socket.receive::<U32>()?.get())?;
            part.fill(0);
            progress.bytes_read += part.len();
        }
        (REPLY_BLOCK_STATUS, Command::BlockStatus { len: asked, zeros }) => {
            let payload = socket.receive_vec(len)?;
            let ([_context, len, state], _) =
                <[U32; 3]>::read_from_prefix(&payload).map_err(|_| protocol_error())?;
            **zeros = if state & STATE_ZERO != 0 { len.get().min(*asked).into() } else { 0 };
        }
        (REPLY_ERROR.., _) => {
            let payload = socket.receive_vec(len)?;
            let ([_, errno], _) =
                <[U16; 2]>::read_from_prefix(&payload).map_err(|_| protocol_error())?;
            progress.errno = Some(errno.get().into());
        }
        _ => return Err(protocol_error()),
    }
    Ok(())
}

/// The part of a read's buffer, which starts at `start` in the export, that a chunk is for.
fn part_of(buf: &mut [u8], start: u64, offset: U64, len: u32) -> io::Result<&mut [u8]> {
    let rest = offset.get().checked_sub(start).and_then(|skipped| buf.get_mut(skipped as usize..));
    rest.and_then(|rest| rest.get_mut(..len as usize)).ok_or_else(protocol_error)
}
