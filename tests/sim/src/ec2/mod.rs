//! Implements the EC2 API in its query protocol: form-encoded requests and XML replies.

mod buckets;
mod describe;
mod errors;
mod latency;
mod mutate;
mod params;
mod prefix_lists;
mod query;
mod shapes;
#[cfg(test)]
mod tests;
mod xml;

use std::collections::BTreeMap;
use std::time::Duration;

use Handler::{Read, Write};
use buckets::Buckets;
use errors::unauthorized_error;
use params::Params;
use serde::{Deserialize, Serialize};
use xml::Xml;

use crate::cloud::{ApiError, ApiResult, Cloud, Lagged};
use crate::credentials;
use crate::scenario::{Pairs, REGION};

const VERSION: &str = "2016-11-15";

#[derive(Clone, Copy)]
enum Handler {
    Read(fn(&Cloud, Params) -> ApiResult<Xml>),
    Write(fn(&mut Cloud, Params) -> ApiResult<Xml>),
}

const ACTIONS: &[(&str, Handler)] = &[
    ("AssignIpv6Addresses", Write(mutate::assign_ipv6)),
    ("AssignPrivateIpAddresses", Write(mutate::assign)),
    ("AttachNetworkInterface", Write(mutate::attach)),
    ("CreateManagedPrefixList", Write(prefix_lists::create)),
    ("CreateNetworkInterface", Write(mutate::create)),
    ("CreateNetworkInterfacePermission", Write(mutate::create_permission)),
    ("CreateTags", Write(mutate::create_tags)),
    ("DeleteManagedPrefixList", Write(prefix_lists::delete)),
    ("DeleteNetworkInterface", Write(mutate::delete)),
    ("DescribeInstanceTypes", Read(describe::instance_types)),
    ("DescribeInstances", Read(describe::instances)),
    ("DescribeManagedPrefixLists", Read(prefix_lists::describe)),
    ("DescribeNetworkInterfaces", Read(describe::interfaces)),
    ("DescribeSecurityGroups", Read(describe::security_groups)),
    ("DescribeSubnets", Read(describe::subnets)),
    ("DescribeVpcs", Read(describe::vpcs)),
    ("DetachNetworkInterface", Write(mutate::detach)),
    ("GetManagedPrefixListEntries", Read(prefix_lists::entries)),
    ("ModifyManagedPrefixList", Write(prefix_lists::modify)),
    ("ModifyNetworkInterfaceAttribute", Write(mutate::modify)),
    ("UnassignIpv6Addresses", Write(mutate::unassign_ipv6)),
    ("UnassignPrivateIpAddresses", Write(mutate::unassign)),
];

pub fn action_names() -> Vec<&'static str> {
    ACTIONS.iter().map(|(name, _)| *name).collect()
}

#[derive(Deserialize, Serialize)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

/// A request that has passed authentication and throttling, but has not taken effect yet.
pub struct Call {
    pub action: &'static str,
    /// The time from the call's arrival to its reply.
    pub latency: Duration,
    handler: Handler,
    params: Params,
}

impl Call {
    pub fn mutates(&self) -> bool {
        matches!(self.handler, Write(_))
    }
}

pub struct Ec2 {
    /// The number of calls by action, including refused calls. A call is counted when it is refused or takes
    /// effect.
    pub calls: BTreeMap<String, u64>,
    /// The number of refused calls by error code.
    pub refusals: BTreeMap<String, u64>,
    buckets: Buckets,
    /// The possibly stale copy of the cloud that Describe calls read.
    described: Lagged<Cloud>,
}

impl Ec2 {
    pub fn new(cloud: &Cloud) -> Self {
        Self {
            calls: BTreeMap::new(),
            refusals: BTreeMap::new(),
            buckets: Buckets::default(),
            described: Lagged::new(cloud.clone()),
        }
    }

    /// Records a change to the cloud or its faults, so that Describe calls show it after their lag.
    pub fn sync(&mut self, cloud: &mut Cloud) {
        if std::mem::take(&mut cloud.faults.drain_buckets) {
            self.buckets.drain(cloud.now());
        }
        self.described.set_staleness(cloud.now(), cloud.faults.describe_staleness());
        self.described.push(cloud.now(), cloud.clone());
    }

    /// Runs the first half of a request: every check that can refuse it without looking at a resource.
    pub fn admit(
        &mut self,
        cloud: &mut Cloud,
        authorization: Option<&str>,
        form: &[u8],
    ) -> Result<Call, Reply> {
        let mut params = Params::parse(form);
        let Ok(Some(action)) = params.optional::<String>("Action") else {
            return Err(self.refuse(&ApiError::new("MissingAction", "The request has no Action")));
        };
        match self.check_request(cloud, authorization, &action, params) {
            Ok(call) => Ok(call),
            Err(error) => {
                *self.calls.entry(action).or_default() += 1;
                Err(self.refuse(&error))
            }
        }
    }

    /// Runs the second half of a request: the action itself. If the call `mutates`, the caller must then call
    /// `sync`.
    pub fn perform(&mut self, cloud: &mut Cloud, call: Call) -> Reply {
        *self.calls.entry(call.action.into()).or_default() += 1;
        let result = match call.handler {
            Read(read) => {
                read(&self.described.read(cloud.now()).with_clock_and_faults_of(cloud), call.params)
            }
            Write(write) => write(cloud, call.params),
        };
        match result {
            Ok(_) if cloud.faults.lose_reply.remove(call.action) => self.refuse(&internal_error()),
            Ok(content) => success_reply(call.action, content),
            Err(error) => self.refuse(&error),
        }
    }

    /// Counts the error and renders its reply.
    pub fn refuse(&mut self, error: &ApiError) -> Reply {
        *self.refusals.entry(error.code.clone()).or_default() += 1;
        error_reply(error)
    }

    fn check_request(
        &mut self,
        cloud: &mut Cloud,
        authorization: Option<&str>,
        action: &str,
        mut params: Params,
    ) -> ApiResult<Call> {
        let now = cloud.now();
        let faults = &mut cloud.faults;
        if faults.ec2_down {
            return Err(ApiError::new(
                "Unavailable",
                "The service is unavailable. Please try again shortly.",
            ));
        }
        check_signed(authorization)?;
        let (action, handler) = find_action(action)?;
        check_version(&params.required::<String>("Version")?)?;
        if faults.throttle.contains(action)
            || (faults.throttle_buckets && !self.buckets.take(action, &params, now))
        {
            return Err(ApiError::new("RequestLimitExceeded", "Request limit exceeded."));
        }
        let role = credentials::role_of(authorization.unwrap_or_default());
        if faults.deny.contains(action) || faults.deny_role.as_deref() == Some(role) {
            return Err(unauthorized_error(role, action));
        }
        // IAM authorises the tags of a create request as a separate CreateTags action. See "Grant permission
        // to tag Amazon EC2 resources during creation" in the EC2 User Guide.
        if params.has("TagSpecification") && faults.deny.contains("CreateTags") {
            return Err(unauthorized_error(role, "CreateTags"));
        }
        if faults.fail_once.remove(action) {
            return Err(internal_error());
        }
        let latency = if faults.latency { latency::random_for(action) } else { Duration::ZERO };
        Ok(Call { action, latency, handler, params })
    }
}

/// Runs an action as the account's operator (its administrator). The call ignores every fault, and is not
/// counted in `Ec2::calls`.
pub fn call_as_operator(cloud: &mut Cloud, action: &str, params: Pairs) -> Reply {
    let mut params = Params::from_pairs(params);
    let result = cloud.as_operator(|cloud| {
        let (_, handler) = find_action(action)?;
        if let Some(version) = params.optional::<String>("Version")? {
            check_version(&version)?;
        }
        match handler {
            Read(read) => read(cloud, params),
            Write(write) => write(cloud, params),
        }
    });
    result.map_or_else(|error| error_reply(&error), |content| success_reply(action, content))
}

fn find_action(action: &str) -> ApiResult<(&'static str, Handler)> {
    ACTIONS.iter().find(|(name, _)| *name == action).copied().ok_or_else(|| {
        ApiError::new("InvalidAction", format!("The action {action} is not valid for this web service."))
    })
}

fn check_version(version: &str) -> ApiResult {
    if version != VERSION {
        return Err(ApiError::new("NoSuchVersion", format!("The API version must be {VERSION}")));
    }
    Ok(())
}

fn success_reply(action: &str, content: Xml) -> Reply {
    let namespace = format!(r#" xmlns="http://ec2.amazonaws.com/doc/{VERSION}/""#);
    let body = content.text("requestId", request_id()).document(&format!("{action}Response"), &namespace);
    Reply { status: 200, body }
}

fn error_reply(error: &ApiError) -> Reply {
    let details = Xml::new().text("Code", &error.code).text("Message", &error.message);
    let body = Xml::new().child("Errors", Xml::new().child("Error", details)).text("RequestID", request_id());
    Reply { status: error.http_status(), body: body.document("Response", "") }
}

fn internal_error() -> ApiError {
    ApiError::new("InternalError", "An internal error has occurred")
}

/// Checks the form and scope of a SigV4 header. The signature itself is not recomputed.
fn check_signed(authorization: Option<&str>) -> ApiResult {
    let scope = format!("/{REGION}/ec2/aws4_request");
    let signed = authorization.is_some_and(|header| {
        header.starts_with("AWS4-HMAC-SHA256 Credential=")
            && [&scope, "SignedHeaders=", "Signature="].iter().all(|part| header.contains(part))
    });
    if !signed {
        let message = format!("The request must be signed with Signature Version 4, for ec2 in {REGION}");
        return Err(ApiError::new("AuthFailure", message));
    }
    Ok(())
}

fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}
