//! Starts the agent. Calls to IMDS and EC2 are retried until they succeed, and the agent reports their failures
//! meanwhile.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use eniac_aws_node::{LeaseWriter, PolicyAgent, checkpoints, detect};
use eniac_cloud::{Ec2, Imds};
use eniac_common::{default_host_entries, default_pod_entries};
use eniac_config::Settings;
use eniac_core::{Core, Event, Startup, problems};
use eniac_datapath::{Datapath, Installation, Options, best_attach_mode, cpu_count};
use eniac_ipam::Record;
use eniac_kube::Reporter;
use eniac_linux::hardware::Sysfs;
use eniac_linux::lock;
use eniac_metrics::Metrics;
use eniac_model::settings::NodeSettings;
use eniac_model::{Identity, Limits, Problem};
use tokio::signal::unix::{SignalKind, signal};

use crate::checkpoint::Checkpoint;
use crate::clock::Clock;
use crate::cloud::Cloud;
use crate::event_loop::{EventLoop, NodeState, Tasks};
use crate::inbox::Inbox;
use crate::install::ConfigFile;
use crate::records::RecordTasks;
use crate::registration::Registrar;
use crate::startup_responder::StartupResponder;
use crate::{aws_node_servers, cluster, devices, install, instance_limits, metrics_server, socket};

/// Runs the agent until SIGTERM or SIGINT. The direct flows then go to conntrack, and traffic goes on without the agent.
///
/// If there are `mistakes` in the settings, the agent changes nothing on the node and only reports them.
pub async fn run(settings: Settings, mistakes: Vec<Problem>) -> Result<(), Problem> {
    let listen = |kind| {
        signal(kind).map_err(|error| {
            Problem::new(format!("could not handle signals: {error}"), "Raise the limit on open files.")
        })
    };
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let _agent_lock = lock::take_agent_lock()?;
    let (inbox, messages) = Inbox::new();
    socket::start(inbox.clone())?;
    let reporter = Reporter::new(&settings.node, settings.flags.taint);
    let mut responder = StartupResponder::new(messages, reporter.clone());
    let work = async {
        // A failure of the wait for aws-node to stop is not reported on the Node, since aws-node is serving the node's
        // pods.
        detect::wait_until_stopped(&settings.node.aws_checkpoint, !Installation::exists()).await?;
        responder.add_notices(settings.notices.clone());
        let metrics = Metrics::new(settings.node.has_api_server());
        if settings.serves_metrics {
            tokio::spawn(metrics_server::serve(
                metrics.clone(),
                settings.flags.metrics_address,
                settings.flags.pod_metrics,
                devices::hardware(&settings),
                inbox.clone(),
            ));
        }
        if !mistakes.is_empty() {
            responder.report_mistakes_forever(mistakes).await;
        }
        match start(settings, &mut responder, inbox, metrics).await {
            Ok(event_loop) => {
                event_loop.run(responder.queued, responder.messages).await;
                Ok(())
            }
            Err(problem) => {
                reporter.report_exit(problem.clone()).await;
                Err(problem)
            }
        }
    };
    tokio::select! {
        outcome = work => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; the programs stay attached");
    reporter.report_stop().await;
    Ok(())
}

async fn start(
    settings: Settings,
    responder: &mut StartupResponder,
    inbox: Inbox,
    metrics: Metrics,
) -> Result<EventLoop, Problem> {
    let imds_metrics = metrics.clone();
    let imds =
        Imds::default().observed(move |took, was_answered| imds_metrics.imds_request(took, was_answered));
    let identity = responder.retry(async || imds.identity().await).await;
    let snapshot = responder.retry(async || imds.snapshot(identity.mac).await).await;
    let clock = Clock::start();
    let (checkpoint, mut record, notice) =
        Checkpoint::open(&settings.flags.state_dir, &identity.instance_id, clock.now())?;
    responder.add_notices(notice);
    // If aws-node has run since the checkpoint was written, it may have given any address in the checkpoint back to EC2.
    if checkpoints::written_by_aws_node(&settings.node.aws_checkpoint) > checkpoint.modified() {
        record.forget_enis();
    }
    let (ec2, limits) = connect_to_ec2(&settings, &identity, responder).await;

    metrics.node_setup_began();
    responder.add_notices(eniac_aws_node::adopt_pods(&settings.node).await?);
    let datapath = open_datapath(&settings, responder, &inbox)?;
    // Without a checkpoint, the pinned maps show which addresses the previous agent held.
    let previous_pool = if record == Record::default() { datapath.previous_pool()? } else { Vec::new() };
    install::install_plugins(&settings)?;

    let mut node_ipv6: Option<Ipv6Addr> = None;
    if settings.node.stack.families.has_ipv6() {
        node_ipv6 = responder.retry(async || imds.ipv6_address(identity.mac).await).await;
    }
    responder.add_notices(aws_node_servers::start(&settings, &identity, node_ipv6, &inbox).await?);
    let (store, cluster) = cluster::start(&settings, &identity.instance_id, &inbox).await?;
    let pod_api = cluster.api.clone().filter(|_| settings.node.annotates_pods);
    let policy_agent = PolicyAgent::new(&settings.node);
    let has_policy_agent = policy_agent.as_ref().is_some_and(PolicyAgent::is_expected);
    let tasks = Tasks {
        cloud: Cloud { ec2, imds, primary: identity.mac, metrics: metrics.clone(), inbox: inbox.clone() },
        records: RecordTasks::start(
            datapath.nat(),
            datapath.traffic(),
            settings.node.snat.timeouts,
            inbox.clone(),
        )?,
        registrar: Registrar::new(policy_agent, pod_api, inbox.clone()),
        cluster,
    };
    tasks.cloud.start_polling_imds();
    if let Some(notice) = tasks.registrar.notice() {
        tracing::warn!("{notice}");
    }

    tracing::info!(instance = %identity.instance_id, r#type = %identity.instance_type, cards = limits.cards.len(), "running");
    let startup = Startup {
        settings: NodeSettings { has_policy_agent, ..settings.node.clone() },
        live_settings: cluster::live_settings(&settings, &store),
        cluster: store,
        identity,
        imds: snapshot,
        limits,
        record,
        previous_pool,
        has_ipv6: datapath.has_ipv6(),
        nat_usage: datapath.nat().empty_usage(),
        previous_policy: datapath.previous_policy(),
        previous_ranges: datapath.previous_ranges()?,
        devices: devices::start(&settings, &inbox)?,
        seed: fastrand::u64(..),
    };
    let aws_checkpoint = LeaseWriter::new(settings.node.aws_checkpoint.clone());
    Ok(EventLoop {
        core: Core::new(startup, clock.now()),
        clock,
        settings,
        inbox,
        clients: HashMap::new(),
        notices: std::mem::take(&mut responder.notices),
        metrics,
        node: NodeState { datapath, checkpoint, aws_checkpoint, cni_config: ConfigFile::default() },
        tasks,
    })
}

/// Returns the EC2 client, which is `None` in IMDS-only mode, and the instance type's limits.
async fn connect_to_ec2(
    settings: &Settings,
    identity: &Identity,
    responder: &mut StartupResponder,
) -> (Option<Ec2>, Limits) {
    let mut ec2 = None;
    if !settings.imds_only {
        ec2 = Some(Ec2::connect(identity.clone(), settings.ec2_endpoint.clone(), settings.ec2_timeout).await);
    }
    let (limits, notice) =
        responder.retry(async || instance_limits::of(ec2.as_ref(), &identity.instance_type).await).await;
    responder.add_notices(notice);
    if let Some(ec2) = &mut ec2 {
        let (ena_express, notice) =
            problems::ena_express(settings.flags.cards.ena_express, &limits, settings.node.pod_mtu);
        ec2.ena_express = ena_express;
        responder.add_notices(notice);
    }
    (ec2, limits)
}

fn open_datapath(
    settings: &Settings,
    responder: &mut StartupResponder,
    inbox: &Inbox,
) -> Result<Datapath, Problem> {
    let flags = &settings.flags;
    let options = Options {
        attach: flags.attach_mode().unwrap_or_else(best_attach_mode),
        nat_entries: flags.nat_entries.unwrap_or_else(|| default_pod_entries(cpu_count())),
        host_nat_entries: flags.host_nat_entries.unwrap_or_else(|| default_host_entries(cpu_count())),
        nat_timeouts: settings.node.snat.timeouts,
        log_drops: flags.log_drops,
        ipv6: settings.node.stack.uses_ipv6(),
        direct_path: settings.node.direct_path,
    };
    let inbox = inbox.clone();
    let datapath = Datapath::open(
        options,
        Sysfs(flags.cards.sysfs.clone()),
        &settings.node.veth_prefix,
        move |event| inbox.event(Event::Host(event)),
    )?;
    let usage = datapath.nat().empty_usage();
    if usage.pods.capacity != options.nat_entries || usage.host.capacity != options.host_nat_entries {
        responder.add_notices([Problem::new(
            format!(
                "the pinned NAT tables keep their sizes of {} and {} entries",
                usage.pods.capacity, usage.host.capacity
            ),
            "A smaller ENIAC_NAT_ENTRIES or ENIAC_HOST_NAT_ENTRIES takes effect when the node next boots.",
        )]);
    }
    Ok(datapath)
}
