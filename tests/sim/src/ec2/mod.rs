//! The EC2 API, in its query protocol.

mod describe;
mod mutate;
mod params;
mod query;
mod shapes;
#[cfg(test)]
mod tests;
mod xml;

use std::collections::BTreeMap;

use params::Params;
use xml::Xml;

use crate::cloud::{ACCOUNT, Cloud, Outcome, REGION, Refusal};

const VERSION: &str = "2016-11-15";

type Handler = fn(&mut Cloud, Params) -> Outcome<Xml>;

const ACTIONS: &[(&str, Handler)] = &[
    ("AssignPrivateIpAddresses", mutate::assign),
    ("AttachNetworkInterface", mutate::attach),
    ("CreateNetworkInterface", mutate::create),
    ("CreateTags", mutate::create_tags),
    ("DeleteNetworkInterface", mutate::delete),
    ("DescribeInstanceTypes", describe::instance_types),
    ("DescribeInstances", describe::instances),
    ("DescribeNetworkInterfaces", describe::interfaces),
    ("DescribeSecurityGroups", describe::security_groups),
    ("DescribeSubnets", describe::subnets),
    ("DescribeVpcs", describe::vpcs),
    ("DetachNetworkInterface", mutate::detach),
    ("ModifyNetworkInterfaceAttribute", mutate::modify),
    ("UnassignPrivateIpAddresses", mutate::unassign),
];

pub fn action_names() -> impl Iterator<Item = &'static str> {
    ACTIONS.iter().map(|(name, _)| *name)
}

pub struct Reply {
    pub status: u16,
    pub body: String,
}

#[derive(Default)]
pub struct Ec2 {
    /// By action, refused ones too.
    pub calls: BTreeMap<String, u64>,
    /// By error code.
    pub refusals: BTreeMap<String, u64>,
}

impl Ec2 {
    pub fn call(&mut self, cloud: &mut Cloud, authorization: Option<&str>, form: &[u8]) -> Reply {
        match self.dispatch(cloud, authorization, Params::parse(form)) {
            Ok(body) => Reply { status: 200, body },
            Err(refusal) => self.refuse(&refusal),
        }
    }

    pub fn refuse(&mut self, refusal: &Refusal) -> Reply {
        *self.refusals.entry(refusal.code.clone()).or_default() += 1;
        let error = Xml::new().text("Code", &refusal.code).text("Message", &refusal.message);
        let body =
            Xml::new().child("Errors", Xml::new().child("Error", error)).text("RequestID", request_id());
        Reply { status: refusal.http_status(), body: body.document("Response", "") }
    }

    fn dispatch(
        &mut self,
        cloud: &mut Cloud,
        authorization: Option<&str>,
        mut params: Params,
    ) -> Outcome<String> {
        let action: String = params
            .optional("Action")?
            .ok_or_else(|| Refusal::new("MissingAction", "The request has no Action"))?;
        *self.calls.entry(action.clone()).or_default() += 1;
        if cloud.faults.ec2_down {
            return Err(Refusal::new("Unavailable", "The service is unavailable. Please try again shortly."));
        }
        check_signed(authorization)?;
        let (_, handler) = ACTIONS.iter().find(|(name, _)| *name == action).ok_or_else(|| {
            Refusal::new("InvalidAction", format!("The action {action} is not valid for this web service."))
        })?;
        if params.required::<String>("Version")? != VERSION {
            return Err(Refusal::new("NoSuchVersion", format!("The API version must be {VERSION}")));
        }
        if cloud.faults.throttle.contains(&action) {
            return Err(Refusal::new("RequestLimitExceeded", "Request limit exceeded."));
        }
        if cloud.faults.deny.contains(&action) {
            return Err(denied(&action));
        }
        let content = handler(cloud, params)?;
        if cloud.faults.lose_reply.remove(&action) {
            return Err(Refusal::new("InternalError", "An internal error has occurred"));
        }
        let namespace = format!(r#" xmlns="http://ec2.amazonaws.com/doc/{VERSION}/""#);
        Ok(content.text("requestId", request_id()).document(&format!("{action}Response"), &namespace))
    }
}

/// Checks the form and scope of a SigV4 header. The signature itself is not recomputed.
fn check_signed(authorization: Option<&str>) -> Outcome {
    let scope = format!("/{REGION}/ec2/aws4_request");
    let signed = authorization.is_some_and(|header| {
        header.starts_with("AWS4-HMAC-SHA256 Credential=")
            && [&scope, "SignedHeaders=", "Signature="].iter().all(|part| header.contains(part))
    });
    if !signed {
        let message = format!("The request must be signed with Signature Version 4, for ec2 in {REGION}");
        return Err(Refusal::new("AuthFailure", message));
    }
    Ok(())
}

fn denied(action: &str) -> Refusal {
    let message = format!(
        "You are not authorized to perform this operation. User: arn:aws:sts::{ACCOUNT}:assumed-role/node/session \
         is not authorized to perform: ec2:{action} because no identity-based policy allows the ec2:{action} action."
    );
    Refusal::new("UnauthorizedOperation", message)
}

fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
