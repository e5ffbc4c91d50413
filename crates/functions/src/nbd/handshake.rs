//! The handshake phase of the NBD protocol (`doc/proto.md` of the NBD project).

use std::io;

use zerocopy::FromBytes;
use zerocopy::big_endian::{U16, U32, U64};

use super::socket::{Socket, protocol_error};
use crate::function::refused;

const NEWSTYLE: &[u8; 8] = b"IHAVEOPT";
const OLDSTYLE: u64 = 0x0000_4202_8186_1253;
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERROR: u32 = 1 << 31;
const REP_ERR_UNSUP: u32 = REP_ERROR + 1;
const REP_ERR_TLS_REQD: u32 = REP_ERROR + 5;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const FLAG_READ_ONLY: u16 = 1 << 1;
const FLAG_SEND_FLUSH: u16 = 1 << 2;
const FLAG_SEND_WRITE_ZEROES: u16 = 1 << 6;

/// The longest payload that every server takes, unless it says otherwise.
const DEFAULT_MAX_PAYLOAD: u64 = 32 << 20;

/// What a server says of an export.
#[derive(Clone, Copy)]
pub(crate) struct Export {
    pub size: u64,
    flags: u16,
    /// Offsets and lengths must be multiples of this.
    pub(super) min_block: u64,
    pub(super) max_payload: u64,
    /// Whether block status is on offer, in the `base:allocation` context.
    pub(super) has_block_status: bool,
}

impl Export {
    fn new(size: U64, flags: u16) -> Self {
        Self {
            size: size.get(),
            flags,
            min_block: 1,
            max_payload: DEFAULT_MAX_PAYLOAD,
            has_block_status: false,
        }
    }

    pub(super) fn can_write_zeros(&self) -> bool {
        self.flags & FLAG_SEND_WRITE_ZEROES != 0
    }

    /// Refuses an export that cannot keep what is written to it.
    pub fn check_durable(&self) -> io::Result<()> {
        if self.flags & FLAG_READ_ONLY != 0 {
            Err(refused("the NBD export is read-only; export it for writing"))
        } else if self.flags & FLAG_SEND_FLUSH == 0 {
            Err(refused(
                "the NBD export cannot flush, so a power cut could lose writes; turn that on in the server",
            ))
        } else {
            Ok(())
        }
    }
}

/// The type and data of each reply to an option. The last is an acknowledgement or an error.
type Replies = Vec<(u32, Vec<u8>)>;

fn send_option(socket: &mut Socket, option: u32, data: &[u8]) -> io::Result<()> {
    socket.send(&[NEWSTYLE, &option.to_be_bytes(), &(data.len() as u32).to_be_bytes(), data])
}

fn ask(socket: &mut Socket, option: u32, data: &[u8]) -> io::Result<Replies> {
    send_option(socket, option, data)?;
    let mut replies = Vec::new();
    while replies.len() < 64 {
        let (magic, [echoed, kind, len]) =
            (socket.receive::<U64>()?, socket.receive::<[U32; 3]>()?);
        if magic != REPLY_MAGIC || echoed != option {
            break;
        }
        replies.push((kind.get(), socket.receive_vec(len.get())?));
        if kind == REP_ACK || kind & REP_ERROR != 0 {
            return Ok(replies);
        }
    }
    Err(protocol_error())
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

/// Sends `NBD_OPT_INFO` or `NBD_OPT_GO`. `None` means that the server is too old for them.
fn ask_for_export(socket: &mut Socket, option: u32, name: &str) -> io::Result<Option<Export>> {
    let wanted = [1, INFO_BLOCK_SIZE].map(u16::to_be_bytes);
    let (mut export, mut sizes) = (None, None);
    for (kind, data) in ask(socket, option, &[&counted(name), wanted.as_flattened()].concat())? {
        match (kind, U16::read_from_prefix(&data).map(|(info, rest)| (info.get(), rest))) {
            (REP_INFO, Ok((INFO_EXPORT, rest))) => {
                let (size, rest) = U64::read_from_prefix(rest).map_err(|_| protocol_error())?;
                export =
                    U16::read_from_bytes(rest).ok().map(|flags| Export::new(size, flags.get()));
            }
            (REP_INFO, Ok((INFO_BLOCK_SIZE, rest))) => {
                sizes = <[U32; 3]>::read_from_bytes(rest).ok()
            }
            (REP_ERR_UNSUP, _) => return Ok(None),
            (REP_ERR_TLS_REQD, _) => {
                return Err(refused(
                    "the NBD server requires TLS; reach it through a tunnel instead",
                ));
            }
            (REP_ERROR.., _) => {
                let why = String::from_utf8_lossy(&data);
                return Err(refused(format!(
                    "the NBD server refused the export {name:?}: {why:?}; `qemu-nbd --list` shows what it has"
                )));
            }
            _ => {}
        }
    }
    let mut export = export.ok_or_else(protocol_error)?;
    if let Some([min, _, max]) = sizes.map(|sizes| sizes.map(|size| u64::from(size.get()))) {
        if !min.is_power_of_two() || min > max.min(64 << 10) {
            return Err(protocol_error());
        }
        export.min_block = min;
        export.max_payload = max.min(DEFAULT_MAX_PAYLOAD) / min * min;
        export.size -= export.size % min;
    }
    Ok(Some(export))
}

enum Greeting {
    Oldstyle(Export),
    Newstyle { takes_options: bool },
}

fn greet(socket: &mut Socket) -> io::Result<Greeting> {
    match socket.receive::<[[u8; 8]; 2]>()? {
        [magic, _] if &magic != b"NBDMAGIC" => Err(protocol_error()),
        [_, style] if &style == NEWSTYLE => {
            let fixed = socket.receive::<U16>()?.get() & FIXED_NEWSTYLE;
            socket.send(&[&u32::from(fixed).to_be_bytes()])?;
            Ok(Greeting::Newstyle { takes_options: fixed != 0 })
        }
        [_, style] if style == OLDSTYLE.to_be_bytes() => {
            let (size, flags) = (socket.receive()?, socket.receive::<U32>()?);
            socket.receive::<[u8; 124]>()?;
            Ok(Greeting::Oldstyle(Export::new(size, flags.get() as u16)))
        }
        _ => Err(protocol_error()),
    }
}

/// Asks about an export without using it, so that a server which ends with its first client goes on.
/// `None` means that the server is too old for that.
pub(super) fn inquire(socket: &mut Socket, name: &str) -> io::Result<Option<Export>> {
    match greet(socket)? {
        Greeting::Oldstyle(export) => Ok(Some(export)),
        Greeting::Newstyle { takes_options: false } => Ok(None),
        Greeting::Newstyle { takes_options: true } => {
            let export = ask_for_export(socket, OPT_INFO, name);
            // The server may close the connection without answering.
            _ = ask(socket, OPT_ABORT, &[]);
            export
        }
    }
}

/// Takes the connection to the transmission phase.
pub(super) fn enter(socket: &mut Socket, name: &str) -> io::Result<Export> {
    match greet(socket)? {
        Greeting::Oldstyle(_) if !name.is_empty() => {
            return Err(refused("the NBD server has no named exports; leave the name out"));
        }
        Greeting::Oldstyle(export) => return Ok(export),
        Greeting::Newstyle { takes_options: false } => {}
        Greeting::Newstyle { takes_options: true } => {
            let has = |replies: Replies, wanted| replies.iter().any(|(kind, _)| *kind == wanted);
            let query =
                [counted(name), 1u32.to_be_bytes().into(), counted("base:allocation")].concat();
            let has_block_status = has(ask(socket, OPT_STRUCTURED_REPLY, &[])?, REP_ACK)
                && has(ask(socket, OPT_SET_META_CONTEXT, &query)?, REP_META_CONTEXT);
            if let Some(export) = ask_for_export(socket, OPT_GO, name)? {
                return Ok(Export { has_block_status, ..export });
            }
        }
    }
    send_option(socket, OPT_EXPORT_NAME, name.as_bytes())?;
    let (size, flags) = (socket.receive()?, socket.receive::<U16>()?);
    socket.receive::<[u8; 124]>()?;
    Ok(Export::new(size, flags.get()))
}
