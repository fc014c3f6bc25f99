//! The points about creating ENIs. None of these is attached.

use eniac_cni::protocol::Problem;
use eniac_ipam::{NewEni, Reply, Request};

use super::bench::Bench;
use super::report::{Point, Report};

pub async fn try_all(bench: &mut Bench, report: &mut Report) -> Result<(), Problem> {
    let new = bench.new_eni();
    let first = bench.create(new.clone()).await?;
    let is_remembered = bench.create(new.clone()).await?.id == first.id;
    report.answer(Point::TokenIsRemembered, is_remembered, "");

    bench.must(Request::Delete { eni: first.id.clone() }).await?;
    bench.forget(&first.id);
    let (created_nothing, detail) = match bench.call(Request::Create(new)).await? {
        Ok(Reply::Created(eni)) if eni.id == first.id => (true, "It names the deleted ENI.".into()),
        Ok(_) => (false, String::new()),
        Err(error) => (true, format!("EC2 answers {}.", error.code)),
    };
    report.answer(Point::TokenOutlivesEni, created_nothing, detail);

    match bench.call(Request::Create(NewEni { is_trunk: true, ..bench.new_eni() })).await? {
        Ok(_) => report.answer(Point::CreateTrunk, true, ""),
        Err(error) => report.answer(Point::CreateTrunk, false, format!("EC2 answers {}.", error.code)),
    }
    Ok(())
}
