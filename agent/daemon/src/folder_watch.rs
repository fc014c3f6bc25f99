//! Polls the folder of manifests, and sends its changes to the event loop.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use eniac_kube::Folder;
use eniac_linux::threads;
use eniac_model::Problem;

use crate::inbox::{Inbox, Message};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct FolderWatch {
    folder: Arc<Mutex<Folder>>,
    inbox: Inbox,
}

impl FolderWatch {
    pub fn start(folder: Folder, inbox: Inbox) -> Result<Self, Problem> {
        let watch = Self { folder: Arc::new(Mutex::new(folder)), inbox };
        let in_thread = watch.clone();
        threads::spawn("manifests", move || {
            loop {
                std::thread::sleep(POLL_INTERVAL);
                in_thread.poll(in_thread.lock());
            }
        })?;
        Ok(watch)
    }

    /// Makes sure that the event loop gets every Namespace that is in the folder now, before any later message. A pod
    /// whose Namespace has just been written would otherwise start in the default pool.
    pub fn send_new_namespaces(&self) {
        let folder = self.lock();
        if folder.may_have_new_namespaces() {
            self.poll(folder);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Folder> {
        self.folder.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The changes are sent before the lock is released, so that they arrive in order.
    fn poll(&self, mut folder: MutexGuard<'_, Folder>) {
        let changes = folder.poll();
        if !changes.is_empty() {
            self.inbox.send(Message::Cluster(changes));
        }
    }
}
