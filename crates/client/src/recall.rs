//! Giving up local descriptors that keep another client's file from being leased.
//!
//! Only this process can close them, and it may be doing no I/O at all. So a thread, asleep on a
//! socket, hears the daemon's recalls.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use byway_nvme::control::Request;
use spin::mutex::SpinMutex;

use crate::fork::{Owner, try_lock_awhile, without_forks};
use crate::session::keep;
use crate::{Binding, Client, RECONNECT_AFTER, Urgency, sys};

const SHARDS: usize = 16;
const LONGEST_RECONNECT: Duration = Duration::from_secs(2);

/// Files that were opened on one CPU. Closed ones are removed by later opens.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard(SpinMutex<Vec<Weak<Binding>>>);

/// A client's open files.
#[derive(Debug, Default)]
pub struct Registry {
    shards: [Shard; SHARDS],
    /// One more than the [`Owner`] that has the thread, or zero.
    listener: AtomicU32,
}

impl Registry {
    #[inline]
    pub fn add(&self, binding: &Arc<Binding>) {
        let first = rustix::thread::sched_getcpu();
        let mut shards = (first..first + SHARDS).map(|index| &self.shards[index % SHARDS]);
        let Some(mut files) = shards.find_map(|shard| shard.0.try_lock()) else { return };
        files.pop_if(|file| file.strong_count() == 0);
        if files.len() == files.capacity() {
            files.retain(|file| file.strong_count() > 0);
            let live = files.len();
            files.reserve(live);
        }
        files.push(Arc::downgrade(binding));
    }

    pub fn files(&self) -> Vec<Weak<Binding>> {
        let files = |shard: &Shard| try_lock_awhile(&shard.0).map(|files| files.clone());
        self.shards.iter().filter_map(files).flatten().collect()
    }
}

/// Starts the thread, once a daemon has been seen and unless this process has it.
#[inline]
pub fn listen(client: &Arc<Client>) {
    let (listener, this) = (&client.registry.listener, Owner::this_process().0.wrapping_add(1));
    if listener.load(Relaxed) != this
        && client.has_connected()
        && listener.swap(this, Relaxed) != this
    {
        let client = Arc::downgrade(client);
        // Without the thread, this process's local files only count as an outsider's.
        let _ = sys::spawn_without_signals("byway-recall", move || run(&client));
    }
}

/// Ends with the client, whose session's end closes the socket.
fn run(client: &Weak<Client>) {
    let mut pause = RECONNECT_AFTER;
    while let Some(subscribed) = without_forks(|| client.upgrade().map(|it| subscribe(&it))) {
        if let Ok(mut socket) = subscribed {
            let mut key = [0; 2];
            while socket.read_exact(&mut key).is_ok() {
                without_forks(|| answer(client, key));
            }
            pause = RECONNECT_AFTER;
        }
        if client.strong_count() > 0 {
            std::thread::sleep(pause);
        }
        pause = (2 * pause).min(LONGEST_RECONNECT);
    }
}

fn subscribe(client: &Client) -> io::Result<UnixStream> {
    let session = client.session(Urgency::Optional)?;
    let (_, mut fds) = session.call_with(&Request::Subscribe, &[], Urgency::Optional)?;
    Ok(keep(fds.pop().ok_or(rustix::io::Errno::MFILE)?)?.into())
}

fn answer(client: &Weak<Client>, key: [u8; 2]) {
    let files = client.upgrade().map(|client| client.registry.files()).unwrap_or_default();
    files.iter().filter_map(Weak::upgrade).for_each(|file| file.on_recall(key));
}
