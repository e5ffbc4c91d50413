//! An export of an NBD server as a disk.

mod handshake;
mod socket;
mod transmission;
mod uri;

use std::io;
use std::time::Duration;

use handshake::Export;
use socket::Socket;
use transmission::{Command, Request};
pub(crate) use uri::{Server, Uri};

use crate::function::{check_range, fill_with_zeros, pieces};
use crate::{Data, Function, Transfer};

/// A server that is silent for this long has failed.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest range that one block status request asks about. Its length field has 32 bits.
const MAX_STATUS: u64 = 1 << 30;

/// One connection to an NBD server, without TLS. The requests of a batch are in flight together.
pub struct Nbd {
    socket: Socket,
    export: Export,
}

impl Nbd {
    /// Whether `target` is meant as an NBD URI, and not as a path.
    pub fn is_uri(target: &str) -> bool {
        target
            .split_once("://")
            .is_some_and(|(scheme, _)| scheme.starts_with("nbd") && !scheme.contains('/'))
    }

    /// Connects to `nbd://HOST[:PORT][/EXPORT]` or `nbd+unix:///[EXPORT]?socket=PATH`. The export must be
    /// writable, and able to flush.
    pub fn connect(uri: &str) -> io::Result<Self> {
        let uri = Uri::parse(uri)?;
        let mut socket = Socket::new(uri.connect()?)?;
        let export = handshake::enter(&mut socket, &uri.export)?;
        let nbd = Self { socket, export };
        export.check_durable().map(|()| nbd)
    }

    /// Asks about an export without becoming its client. An old server answers with `None`.
    pub(crate) fn inquire(uri: &str) -> io::Result<Option<Export>> {
        let uri = Uri::parse(uri)?;
        handshake::inquire(&mut Socket::new(uri.connect()?)?, &uri.export)
    }

    fn is_aligned(&self, offset: u64, len: u64) -> bool {
        (offset | len).is_multiple_of(self.export.min_block)
    }

    /// Adds an aligned read or write to `requests`, in parts that the server takes.
    fn split<'a>(&self, offset: u64, data: Data<'a>, requests: &mut Vec<Request<'a>>) {
        let step = self.export.max_payload as usize;
        let offsets = (offset..).step_by(step);
        match data {
            Data::Read(buf) => {
                requests.extend(offsets.zip(buf.chunks_mut(step).map(Command::Read)))
            }
            Data::Write(data) => {
                requests.extend(offsets.zip(data.chunks(step).map(Command::Write)))
            }
        }
    }

    fn run_aligned(&mut self, offset: u64, data: Data<'_>) -> io::Result<()> {
        let mut requests = Vec::new();
        self.split(offset, data, &mut requests);
        transmission::run(&mut self.socket, &mut requests)
    }

    /// Reads the whole blocks around a range, and returns them with where the range starts in them.
    fn read_around(&mut self, offset: u64, len: usize) -> io::Result<(Vec<u8>, usize)> {
        let lead = (offset % self.export.min_block) as usize;
        let mut blocks = vec![0; (lead + len).next_multiple_of(self.export.min_block as usize)];
        self.run_aligned(offset - lead as u64, Data::Read(&mut blocks))?;
        Ok((blocks, lead))
    }

    fn zero(&mut self, offset: u64, len: u64, may_deallocate: bool) -> io::Result<()> {
        check_range(self.size(), offset, len)?;
        let (block, end) = (self.export.min_block, offset + len);
        let (first, last) = (offset.next_multiple_of(block), end - end % block);
        if first >= last || !self.export.can_write_zeros() {
            return fill_with_zeros(self, offset, len);
        }
        fill_with_zeros(self, offset, first - offset)?;
        fill_with_zeros(self, last, end - last)?;
        let requests = pieces(first, last - first, self.export.max_payload).map(|piece| {
            (piece.offset, Command::WriteZeroes { len: piece.len as u32, may_deallocate })
        });
        transmission::run(&mut self.socket, &mut requests.collect::<Vec<_>>())
    }
}

impl Function for Nbd {
    fn size(&self) -> u64 {
        self.export.size
    }

    fn read(&mut self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buf.len() as u64)?;
        if self.is_aligned(offset, buf.len() as u64) {
            return self.run_aligned(offset, Data::Read(buf));
        }
        let (blocks, lead) = self.read_around(offset, buf.len())?;
        buf.copy_from_slice(&blocks[lead..][..buf.len()]);
        Ok(())
    }

    fn write(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, data.len() as u64)?;
        if self.is_aligned(offset, data.len() as u64) {
            return self.run_aligned(offset, Data::Write(data));
        }
        let (mut blocks, lead) = self.read_around(offset, data.len())?;
        blocks[lead..][..data.len()].copy_from_slice(data);
        self.run_aligned(offset - lead as u64, Data::Write(&blocks))
    }

    fn transfer(&mut self, batch: &mut [Transfer<'_>]) {
        let (mut aligned, others): (Vec<_>, Vec<_>) = batch.iter_mut().partition(|transfer| {
            let (offset, len) = (transfer.offset, transfer.len() as u64);
            self.is_aligned(offset, len) && check_range(self.size(), offset, len).is_ok()
        });
        let mut requests = Vec::new();
        for transfer in &mut aligned {
            self.split(transfer.offset, transfer.data.reborrow(), &mut requests);
        }
        let result = transmission::run(&mut self.socket, &mut requests);
        for transfer in aligned {
            let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
            transfer.result = result.as_ref().copied().map_err(copy);
        }
        others.into_iter().for_each(|transfer| transfer.run(self));
    }

    fn below(&mut self) -> Option<&mut dyn Function> {
        None
    }

    fn write_zeros(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.zero(offset, len, false)
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.zero(offset, len, true)
    }

    fn known_zeros(&mut self, offset: u64, len: u64) -> u64 {
        let asked = len.min(self.size().saturating_sub(offset)).min(MAX_STATUS);
        let (asked, mut zeros) = (asked - asked % self.export.min_block, 0);
        if self.export.has_block_status && asked > 0 && self.is_aligned(offset, 0) {
            let status = Command::BlockStatus { len: asked as u32, zeros: &mut zeros };
            if transmission::run(&mut self.socket, &mut [(offset, status)]).is_err() {
                return 0;
            }
        }
        zeros
    }

    fn flush(&mut self) -> io::Result<()> {
        transmission::run(&mut self.socket, &mut [(0, Command::Flush)])
    }

    fn checkpoint(&mut self) -> io::Result<()> {
        self.socket.check_idle()
    }
}

impl Drop for Nbd {
    fn drop(&mut self) {
        _ = transmission::disconnect(&mut self.socket);
    }
}
