//! The calls to EC2 and IMDS. Each runs in a task of its own, and sends its result to the event loop.

use std::time::Duration;

use eniac_cloud::{Ec2, Imds};
use eniac_core::Event;
use eniac_metrics::Metrics;
use eniac_model::destinations::{PrefixList, PrefixListError};
use eniac_model::ec2::{CallError, Failure, Reply, Request};
use eniac_model::{EniId, Mac, Problem, SubnetId};

use crate::inbox::Inbox;

/// How often the agent reads an IMDS *snapshot*, which shows changes that others have made to the VPC's ranges and the
/// node's ENIs.
const IMDS_POLL_INTERVAL: Duration = Duration::from_secs(21);

#[derive(Clone)]
pub struct Cloud {
    /// `None` in IMDS-only mode.
    pub ec2: Option<Ec2>,
    pub imds: Imds,
    /// The MAC of the primary ENI.
    pub primary: Mac,
    pub metrics: Metrics,
    pub inbox: Inbox,
}

impl Cloud {
    pub fn start_polling_imds(&self) {
        let cloud = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(IMDS_POLL_INTERVAL).await;
                cloud.send_imds_snapshot().await;
            }
        });
    }

    pub fn read_imds(&self) {
        let cloud = self.clone();
        tokio::spawn(async move { cloud.send_imds_snapshot().await });
    }

    async fn send_imds_snapshot(&self) {
        self.inbox.event(Event::Imds(self.imds.snapshot(self.primary).await.map_err(Problem::from)));
    }

    /// Reads the addresses and security groups of `enis` from IMDS. A failure is not reported here, since the next
    /// snapshot then fails too and is reported.
    pub fn read_imds_enis(&self, enis: Vec<(EniId, Mac)>) {
        let Self { imds, inbox, .. } = self.clone();
        tokio::spawn(async move {
            for (eni, mac) in enis {
                if let Ok(view) = imds.view(mac).await {
                    inbox.event(Event::ImdsEni(eni, view));
                }
            }
        });
    }

    /// Reads the range of `subnet` from the IMDS entry of an ENI in that subnet. IMDS may not know the ENI yet. The
    /// core then asks again at its next resync.
    pub fn find_subnet_cidr(&self, subnet: SubnetId, eni: Mac) {
        let Self { imds, inbox, .. } = self.clone();
        tokio::spawn(async move {
            match imds.subnet_cidr(eni).await {
                Ok(cidr) => inbox.event(Event::SubnetCidr(subnet, cidr)),
                Err(error) => tracing::debug!("{error}"),
            }
        });
    }

    pub fn call_ec2(&self, request: Request) {
        let cloud = self.clone();
        tokio::spawn(async move {
            let result = match &cloud.ec2 {
                Some(ec2) => cloud.metrics.ec2_call(request.action(), ec2.execute(request.clone())).await,
                None => cloud.answer_from_imds(&request).await,
            };
            match &result {
                Ok(_) if request.action().mutates() => tracing::info!("{request}"),
                Ok(_) => tracing::debug!("{request}"),
                Err(error) => tracing::warn!("could not {request}: {error}"),
            }
            cloud.inbox.event(Event::Ec2(request, result));
        });
    }

    pub fn read_prefix_list(&self, list: PrefixList) {
        let Self { ec2, inbox, .. } = self.clone();
        tokio::spawn(async move {
            let result = match &ec2 {
                Some(ec2) => ec2.prefix_list(&list).await,
                None => Err(PrefixListError::NoEc2),
            };
            inbox.event(Event::PrefixListRead(list, result));
        });
    }

    /// In IMDS-only mode the node's ENIs are read from IMDS, and every other read comes back empty.
    async fn answer_from_imds(&self, request: &Request) -> Result<Reply, CallError> {
        if *request != Request::DescribeEnis {
            return Ok(Reply::Done);
        }
        let enis = self.imds.attached_enis(self.primary).await;
        enis.map(Reply::Enis).map_err(|error| CallError {
            failure: Failure::Uncertain,
            code: "Imds".into(),
            message: error.to_string(),
        })
    }
}
