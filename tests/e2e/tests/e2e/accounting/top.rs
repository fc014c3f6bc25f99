//! What one sample of `eniac top` says.

use std::fs;
use std::time::Duration;

use eniac_e2e::{Connection, assert_mentions, eventually, repeat_during};
use serde_json::json;

use super::{pod_in, sample};
use crate::cards::{p4d, pod_with};
use crate::datapath::Testbed;
use crate::metrics::Scrape;
use crate::operator::run;

#[test]
fn the_noisy_neighbour_its_card_and_its_flow_come_first() {
    let lab = p4d().env("ENIAC_CARD_BUDGETS=2=200M").up();
    let [victim, noisy] = ["victim", "noisy"].map(|name| pod_with(&lab, name, "card=2"));
    let peer = lab.host("peer");
    let [mut quiet, mut loud] = [&victim, &noisy].map(|pod| Connection::open(pod, &peer));
    let server = loud.client.peer_addr().unwrap();
    let (sample, text) = repeat_during([|| quiet.exchange()], Duration::from_millis(10), || {
        repeat_during([|| loud.upload(1)], Duration::ZERO, || (sample(&lab, ""), lab.node().run("eniac top")))
    });

    let (card, flow) = (&sample["cards"][0], &sample["flows"][0]);
    assert_eq!(
        json!([
            sample["pods"][0]["pod"],
            card["card"],
            card["busiest_pod"],
            flow["pod"],
            flow["peer"]["port"],
            flow["card"]
        ]),
        json!(["default/noisy", 2, "default/noisy", "default/noisy", server.port(), 2])
    );
    let rate = card["per_second"]["sent_bytes"].as_f64().unwrap() * 8.0;
    assert!((card["budget_percent"].as_f64().unwrap() - rate / 2e6).abs() < 0.01, "{card}");
    assert!((card["bandwidth_percent"].as_f64().unwrap() - rate / 1e9).abs() < 0.01, "{card}");
    // Off a terminal, the command prints one sample.
    let first_row = text.lines().skip_while(|line| !line.starts_with("POD")).nth(1).unwrap();
    assert_eq!(first_row.split_whitespace().take(2).collect::<Vec<_>>(), ["default/noisy", "2"], "{text}");
}

#[test]
fn the_pod_that_has_sent_most_outside_comes_first_even_with_the_agent_down() {
    let Testbed { lab, pod, peer, internet, .. } = Testbed::new();
    let uploader = lab.add_pod("uploader");
    Connection::open(&pod, &peer).upload(8);
    Connection::open(&pod, &internet).upload(1);
    Connection::open(&uploader, &internet).upload(3);
    lab.kill_agent();
    let first = |arguments| sample(&lab, arguments)["pods"][0]["pod"].take();
    assert_eq!(first("--sort total"), "default/web");
    assert_eq!(first("--destination outside --sort total"), "default/uploader");
    assert_eq!(sample(&lab, "uploader")["pods"].as_array().unwrap().len(), 1);

    for (arguments, words) in
        [("nobody", "nobody"), ("--destination moon", "same_zone"), ("--interval 0", "1..=3600")]
    {
        let refusal = run(&lab, &format!("eniac top {arguments}"));
        assert_eq!(refusal.code, 2);
        assert_mentions(&refusal.errors, &[words]);
    }
}

#[test]
fn an_efas_counters_belong_to_the_pod_that_holds_it() {
    let lab = p4d().env("ENIAC_POD_METRICS=true").up();
    lab.try_add_pod("trainer", &["--efas=2"]).unwrap();
    lab.add_pod("web");
    let counters = lab.path("sysfs").join("class/infiniband/rdmap144s27/ports/1/hw_counters");
    let mut sent = 0_u64;
    let send = || {
        sent += 1_000_000;
        fs::write(counters.join("draft"), format!("{sent}\n")).unwrap();
        fs::rename(counters.join("draft"), counters.join("tx_bytes")).unwrap();
    };
    repeat_during([send], Duration::from_millis(10), || {
        eventually("the EFA's traffic is the trainer's", || {
            let sample = sample(&lab, "");
            let efa = &sample["pods"][0]["efas"][0];
            assert_eq!(pod_in(&sample, "web")["efas"], json!([]));
            json!([sample["pods"][0]["pod"], efa["device"], efa["card"]])
                == json!(["default/trainer", "rdmap144s27", 2])
                && efa["per_second"]["sent_bytes"].as_u64() > Some(0)
        });
    });
    let series = r#"eniac_pod_efa_total{pod_namespace="default",pod_name="trainer",card="2",efa_device="rdmap144s27",counter="tx_bytes"}"#;
    eventually("the scrape has the last value", || Scrape::of(&lab).value(series) == sent as f64);
}
