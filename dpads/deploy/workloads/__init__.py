"""What is installed on a device for each kind of model. A task only names one."""

from dpads.deploy.workloads.ads import Ads
from dpads.deploy.workloads.apps import Apps
from dpads.deploy.workloads.base import Workload
from dpads.deploy.workloads.next_word import NextWord

WORKLOADS: dict[str, type[Workload]] = {"apps": Apps, "gboard": NextWord, "ads": Ads}
