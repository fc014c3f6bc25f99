//! What a scrape shows.

mod aws_node;
mod promtool;
mod scrape;
mod shipped;

use eniac_e2e::{Connection, assert_mentions};
pub use scrape::Scrape;

use crate::datapath::Testbed;

#[test]
fn a_scrape_shows_pods_slots_calls_and_the_programs_counters() {
    let testbed = Testbed::new();
    Connection::open(&testbed.pod, &testbed.internet);
    assert_mentions(
        &testbed.lab.scrape(),
        &[
            "200 OK",
            "eniac_ready 1\n",
            "eniac_addresses{state=\"assigned\"} 1\n",
            "eniac_adds_total{result=\"granted\"} 1\n",
            "eniac_card_slots_used{card=\"0\"} 2\n",
            "eniac_ec2_calls_total{action=\"AttachNetworkInterface\",code=\"OK\"} 1\n",
            "eniac_datapath_events_total{event=\"mapping_opened\"} 1\n",
            "eniac_flow_cache_enabled 1\n",
            "eniac_flow_cache_capacity{table=\"flows\"} 32768\n",
            "eniac_flow_cache_hits_total ",
            "eniac_flow_cache_misses_total ",
            "eniac_flow_cache_not_cached_total{reason=\"mangled\"} 0\n",
            "eniac_dropped_packets_total{reason=\"nat_table_full\"} 0\n",
        ],
    );
}
