//! Defines the errors that the EC2 API returns, with their codes and HTTP statuses.

use std::fmt::Display;

#[derive(Debug, thiserror::Error)]
#[error("{code}: {message}")]
pub struct ApiError {
    pub code: String,
    pub message: String,
}

pub type ApiResult<T = ()> = Result<T, ApiError>;

impl ApiError {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }

    pub fn invalid_value(message: impl Into<String>) -> Self {
        Self::new("InvalidParameterValue", message)
    }

    pub fn invalid_combination(message: impl Into<String>) -> Self {
        Self::new("InvalidParameterCombination", message)
    }

    pub fn unassignable(address: impl Display) -> Self {
        Self::invalid_value(format!("Address {address} is reserved or outside the subnet's address range"))
    }

    pub fn in_use(address: impl Display) -> Self {
        Self::new("InvalidIPAddress.InUse", format!("Address {address} is in use"))
    }

    pub fn missing(parameter: &str) -> Self {
        Self::new("MissingParameter", format!("The request must contain the parameter {parameter}"))
    }

    pub fn not_found(resource: Resource, id: &str) -> Self {
        let (code, noun) = match resource {
            Resource::Attachment => ("InvalidAttachmentID.NotFound", "attachment ID"),
            Resource::Group => ("InvalidGroup.NotFound", "security group"),
            Resource::Instance => ("InvalidInstanceID.NotFound", "instance ID"),
            Resource::InstanceType => ("InvalidInstanceType", "instance type"),
            Resource::Interface => ("InvalidNetworkInterfaceID.NotFound", "networkInterface ID"),
            Resource::PrefixList => ("InvalidPrefixListID.NotFound", "prefix list ID"),
            Resource::Subnet => ("InvalidSubnetID.NotFound", "subnet ID"),
            Resource::Vpc => ("InvalidVpcID.NotFound", "vpc ID"),
        };
        Self::new(code, format!("The {noun} '{id}' does not exist"))
    }

    pub fn http_status(&self) -> u16 {
        match self.code.as_str() {
            "AuthFailure" => 401,
            "UnauthorizedOperation" => 403,
            "DryRunOperation" => 412,
            "InternalError" => 500,
            "RequestLimitExceeded" | "Unavailable" | "ServiceUnavailable" => 503,
            _ => 400,
        }
    }
}

/// A kind of EC2 resource, which determines the code of its "not found" error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Attachment,
    Group,
    Instance,
    InstanceType,
    Interface,
    PrefixList,
    Subnet,
    Vpc,
}
