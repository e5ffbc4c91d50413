//! Serving many requests with one batch on the file and one on the backing image for each step.

use std::collections::HashSet;

use super::map::Cluster;
use super::{Qcow2, Room};
use crate::function::check_range;
use crate::{Data, Function, Transfer};

/// The most bytes of clusters that are copied at once, so that they stay in the processor's cache.
const COPY_BYTES: u64 = 512 << 10;

impl Qcow2 {
    pub(super) fn serve(&mut self, batch: &mut [Transfer<'_>]) {
        let (cluster, mut seen) = (self.header.cluster(), HashSet::new());
        let (mut first, rest): (Vec<_>, _) = batch.iter_mut().partition(|transfer| {
            matches!(transfer.data, Data::Write(_))
                && self.space.is_some()
                && self
                    .sole_cluster(transfer)
                    .is_some_and(|entry| !matches!(entry, Cluster::Data { .. }))
                && seen.insert(transfer.offset / cluster)
        });
        let step = if self.backing.is_some() {
            (COPY_BYTES / cluster).max(1) as usize
        } else {
            first.len()
        };
        while !first.is_empty() {
            self.write_first(first.drain(..step.min(first.len())).collect());
        }
        self.pass_down(rest);
    }

    /// The entry of the cluster that a valid request lies in, unless it spans several.
    fn sole_cluster(&self, transfer: &Transfer<'_>) -> Option<Cluster> {
        let (offset, len, cluster) =
            (transfer.offset, transfer.len() as u64, self.header.cluster());
        check_range(self.size(), offset, len).ok()?;
        (len > 0 && offset % cluster + len <= cluster).then(|| self.entry(offset))
    }

    /// Hands on together the requests that need no change to the tables, and serves the others singly.
    fn pass_down(&mut self, transfers: Vec<&mut Transfer<'_>>) {
        let (mut to_file, mut to_backing) = (Vec::new(), Vec::new());
        for transfer in transfers {
            let (offset, is_read) = (transfer.offset, matches!(transfer.data, Data::Read(_)));
            let (within, len) = (offset % self.header.cluster(), transfer.len() as u64);
            let fits = |disk: &dyn Function, offset| offset + len <= disk.size();
            match (self.sole_cluster(transfer), &self.backing) {
                (Some(Cluster::Data { offset: start }), _)
                    if (is_read || self.space.is_some()) && fits(&*self.file, start + within) =>
                {
                    to_file.push((transfer, start + within));
                }
                (Some(Cluster::Absent), Some(backing)) if is_read && fits(&**backing, offset) => {
                    to_backing.push((transfer, offset));
                }
                _ => transfer.run(self),
            }
        }
        forward(&mut *self.file, to_file);
        if let Some(backing) = &mut self.backing {
            forward(&mut **backing, to_backing);
        }
    }

    /// Serves writes to different clusters, none of which has room of its own yet.
    pub(super) fn write_first(&mut self, writes: Vec<&mut Transfer<'_>>) {
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for write in writes {
            match self.make_room(write.offset) {
                Ok(room) if room.clean || write.len() == room.len => whole.push((write, room)),
                Ok(room) => partial.push((write, room)),
                Err(error) => write.result = Err(error),
            }
        }
        self.copy_around(partial);
        let placed = whole.iter_mut().map(|(write, room)| {
            let offset = room.target + (write.offset - room.start);
            (&mut **write, offset)
        });
        forward(&mut *self.file, placed.collect());
        whole
            .iter()
            .filter(|(write, _)| write.result.is_ok())
            .for_each(|(_, room)| self.move_in(*room));
    }

    /// Fills each room with what the disk holds there, and the write over that.
    fn copy_around(&mut self, mut writes: Vec<(&mut Transfer<'_>, Room)>) {
        let (mut scratch, cluster) =
            (std::mem::take(&mut self.scratch), self.header.cluster() as usize);
        scratch.resize(scratch.len().max(writes.len() * cluster), 0);
        let buffers = scratch.chunks_mut(cluster).zip(&writes);
        let mut reads: Vec<_> = buffers
            .map(|(buf, (_, room))| Transfer::new(room.start, Data::Read(&mut buf[..room.len])))
            .collect();
        self.pass_down(reads.iter_mut().collect());

        let (mut copies, mut waiting) = (Vec::new(), Vec::new());
        for (read, (write, room)) in reads.into_iter().zip(&mut writes) {
            write.result = read.result;
            if let (Ok(()), Data::Read(buf), Data::Write(data)) =
                (&write.result, read.data, &write.data)
            {
                buf[(write.offset - room.start) as usize..][..data.len()].copy_from_slice(data);
                copies.push(Transfer::new(room.target, Data::Write(buf)));
                waiting.push((write, *room));
            }
        }
        self.file.transfer(&mut copies);
        for (copy, (write, room)) in copies.into_iter().zip(waiting) {
            write.result = copy.result.map(|()| self.move_in(room));
        }
        self.scratch = scratch;
    }
}

/// Has `disk` serve each request at the offset beside it.
fn forward(disk: &mut dyn Function, mut requests: Vec<(&mut Transfer<'_>, u64)>) {
    let moved = requests.iter_mut().map(|(transfer, offset)| match &mut transfer.data {
        Data::Read(buf) => Transfer::new(*offset, Data::Read(buf)),
        Data::Write(data) => Transfer::new(*offset, Data::Write(data)),
    });
    let mut batch: Vec<_> = moved.collect();
    disk.transfer(&mut batch);
    let results: Vec<_> = batch.into_iter().map(|transfer| transfer.result).collect();
    requests.into_iter().zip(results).for_each(|((transfer, _), result)| transfer.result = result);
}
