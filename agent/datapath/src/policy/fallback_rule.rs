//! Keeps the *fallback rule*: one nftables rule, which drops a restricted pod's packet if DNAT sends it out by a link
//! that lacks the programs. No program would judge that packet. A link lacks them until the agent has seen it, and so
//! for as long as the agent is down.

use std::io;

use eniac_linux::netfilter::nftables::{self, Writer};
use eniac_linux::{Context, Error};

use super::fallback_table::{self, NAME, Sets};

#[derive(Default)]
pub(crate) struct FallbackRule {
    writer: Writer,
    table: Table,
    has_logged_failure: bool,
}

#[derive(Default)]
enum Table {
    /// An earlier agent may have left the table, or another program has changed it.
    #[default]
    Unknown,
    /// The table has these sets, or with `None` does not exist.
    Written(Option<Sets>),
    /// The last change failed. It is tried again after the next [`FallbackRule::find_drift`].
    Failed,
}

impl FallbackRule {
    /// Writes the rule with these sets, or with `None` removes it.
    ///
    /// A failure is only logged. The programs enforce policy without the rule, so it must not keep pods from starting.
    pub fn sync(&mut self, desired: Option<Sets>) {
        match &self.table {
            Table::Written(written) if *written == desired => return,
            Table::Failed => return,
            Table::Written(_) | Table::Unknown => {}
        }
        let outcome = match &desired {
            Some(sets) => self.write(sets),
            None => self.remove(),
        };
        if let Err(error) = &outcome
            && !self.has_logged_failure
        {
            tracing::warn!(fix = error.fix(), "network policy's fallback rule is not up to date: {error}");
        }
        self.has_logged_failure = outcome.is_err();
        self.table = outcome.map_or(Table::Failed, |()| Table::Written(desired));
    }

    /// Returns whether another program has changed the table. If so, the next [`Self::sync`] restores it.
    pub fn find_drift(&mut self) -> bool {
        let has_drifted = match &self.table {
            Table::Written(written @ Some(_)) => !fallback_table::read().is_ok_and(|found| found == *written),
            Table::Written(None) | Table::Unknown | Table::Failed => false,
        };
        if has_drifted || matches!(self.table, Table::Failed) {
            self.table = Table::Unknown;
        }
        has_drifted
    }

    fn write(&mut self, sets: &Sets) -> Result<(), Error> {
        let written = self.writer.transact(fallback_table::write_requests(sets));
        if written.is_err() {
            // The old sets lack the newest links, so the rule would drop allowed connections. The write's error is the
            // one to report.
            let _ = self.remove();
        }
        written.context(format!("write the nftables table {NAME}"))
    }

    pub fn remove(&mut self) -> Result<(), Error> {
        let mut remove = || -> io::Result<()> {
            if !nftables::has_table(NAME)? {
                return Ok(());
            }
            self.writer.transact(vec![fallback_table::delete_request()])
        };
        remove().context(format!("remove the nftables table {NAME}"))
    }
}
