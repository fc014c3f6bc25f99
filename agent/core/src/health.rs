//! The agent's recurring jobs, and what a failure of each means for new pods.

use std::collections::BTreeMap;

use eniac_model::Problem;

/// A recurring job. Its last failure is listed as a problem until the job next succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HealthCheck {
    Checkpoint,
    Maps,
    /// Writing network policy to the maps.
    Policy,
    /// Writing aws-node's checkpoints on a node where the network policy agent reads them during an ADD.
    PolicyAgentCheckpoint,
    Links,
    /// Reading the prefix lists of the exclusions from SNAT for the first time.
    SnatExclusions,
    CniConfig,
    /// Listing the pods' veths for the first time. Until then the agent does not know which addresses are in use.
    FirstVethList,
    /// Listing the pods' veths again.
    Veths,
    Flush,
    Sweep,
    AwsNodeCleanup,
    Imds,
    PolicyAgent,
    /// Removing the filters that AWS's network policy agent has left on the veths.
    PolicyAgentFilters,
    PodAnnotation,
    /// Writing `cluster.json`.
    ClusterFile,
    NodeStatus,
    /// Updating the node's CNINode object, which the resource controller reads.
    ResourceController,
    /// Writing aws-node's checkpoints on a node where no ADD waits for them.
    AwsNodeCheckpoint,
    Metrics,
    /// Whether all of the agent's tasks and threads are running.
    Tasks,
}

/// What the failure of a job means for the node and for new pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Impact {
    /// A pod that got an address would have no working network, so ADDs are refused and the node is not ready.
    RefusesAdds,
    /// The node is not ready, but an ADD that does arrive is served.
    NotReady,
    /// The failure is only reported.
    Reported,
}

impl HealthCheck {
    fn impact(self) -> Impact {
        match self {
            Self::Checkpoint
            | Self::Maps
            | Self::Policy
            | Self::PolicyAgentCheckpoint
            | Self::Links
            | Self::SnatExclusions
            | Self::FirstVethList => Impact::RefusesAdds,
            Self::CniConfig => Impact::NotReady,
            Self::Veths
            | Self::Flush
            | Self::Sweep
            | Self::AwsNodeCleanup
            | Self::Imds
            | Self::PolicyAgent
            | Self::PolicyAgentFilters
            | Self::PodAnnotation
            | Self::ClusterFile
            | Self::NodeStatus
            | Self::ResourceController
            | Self::AwsNodeCheckpoint
            | Self::Metrics
            | Self::Tasks => Impact::Reported,
        }
    }
}

#[derive(Default)]
pub struct Health {
    failures: BTreeMap<HealthCheck, Problem>,
}

impl Health {
    /// Records a job's result, and returns its value if it succeeded.
    pub fn record<T>(&mut self, check: HealthCheck, result: Result<T, Problem>) -> Option<T> {
        match result {
            Ok(value) => {
                self.failures.remove(&check);
                Some(value)
            }
            Err(problem) => {
                self.failures.insert(check, problem);
                None
            }
        }
    }

    pub fn failure(&self, check: HealthCheck) -> Option<&Problem> {
        self.failures.get(&check)
    }

    pub fn failures(&self) -> impl Iterator<Item = &Problem> {
        self.failures.values()
    }

    pub fn why_adds_are_refused(&self) -> Option<&Problem> {
        self.first_with(Impact::RefusesAdds)
    }

    pub fn why_not_ready(&self) -> Option<&Problem> {
        self.why_adds_are_refused().or_else(|| self.first_with(Impact::NotReady))
    }

    fn first_with(&self, impact: Impact) -> Option<&Problem> {
        self.failures.iter().find(|(check, _)| check.impact() == impact).map(|(_, problem)| problem)
    }
}
