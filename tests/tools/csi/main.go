// A CSI driver for tests. Each volume is a disk image with ext4, and a snapshot is a copy of its blocks.
//
// It works in the current directory, where the file "blank" is an empty disk. It refuses snapshots while the file
// "refuse" exists, and adds a line to "taken" for each.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
)

const name = "disks.berth.test"

type driver struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	csi.UnimplementedNodeServer
	registration.UnimplementedRegistrationServer
	turn sync.Mutex
}

// The only argument is the socket, in the kubelet's directory of plugins to register.
func main() {
	listener, err := net.Listen("unix", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	server, d := grpc.NewServer(), &driver{}
	csi.RegisterIdentityServer(server, d)
	csi.RegisterControllerServer(server, d)
	csi.RegisterNodeServer(server, d)
	registration.RegisterRegistrationServer(server, d)
	log.Fatal(server.Serve(listener))
}

func (d *driver) run(script string, arguments ...string) error {
	d.turn.Lock()
	defer d.turn.Unlock()
	output, err := exec.Command("sh", append([]string{"-ec", script, "sh"}, arguments...)...).CombinedOutput()
	if err != nil {
		return status.Error(codes.Internal, fmt.Sprintf("%v: %s", err, output))
	}
	return nil
}

func size(disk string) int64 {
	found, err := os.Stat(disk)
	if err != nil {
		return 0
	}
	return found.Size()
}

func (d *driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: name, SupportedVersions: []string{"1.0.0"}}, nil
}

func (d *driver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (d *driver) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: name, VendorVersion: "1"}, nil
}

func (d *driver) Probe(context.Context, *csi.ProbeRequest) (*csi.ProbeResponse, error) {
	return &csi.ProbeResponse{}, nil
}

func (d *driver) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	service := &csi.PluginCapability_Service{Type: csi.PluginCapability_Service_CONTROLLER_SERVICE}
	capability := &csi.PluginCapability{Type: &csi.PluginCapability_Service_{Service: service}}
	return &csi.GetPluginCapabilitiesResponse{Capabilities: []*csi.PluginCapability{capability}}, nil
}

func (d *driver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	can := func(call csi.ControllerServiceCapability_RPC_Type) *csi.ControllerServiceCapability {
		return &csi.ControllerServiceCapability{Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: call}}}
	}
	return &csi.ControllerGetCapabilitiesResponse{Capabilities: []*csi.ControllerServiceCapability{
		can(csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME),
		can(csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT),
	}}, nil
}

func (d *driver) CreateVolume(_ context.Context, request *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	source := "blank"
	if snapshot := request.GetVolumeContentSource().GetSnapshot(); snapshot != nil {
		source = snapshot.SnapshotId
	}
	err := d.run(`test -e "$2" || cp --sparse=always "$1" "$2"`, source, request.Name)
	volume := &csi.Volume{VolumeId: request.Name, CapacityBytes: size(request.Name), ContentSource: request.VolumeContentSource}
	return &csi.CreateVolumeResponse{Volume: volume}, err
}

func (d *driver) DeleteVolume(_ context.Context, request *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	return &csi.DeleteVolumeResponse{}, d.run(`rm -f "$1" "$1.mount"`, request.VolumeId)
}

func (d *driver) CreateSnapshot(_ context.Context, request *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	err := d.run(`
		test ! -e "$2" || exit 0
		test ! -e refuse || { echo "the disks take no snapshots today"; exit 1; }
		fsfreeze --freeze "$1.mount/"; trap 'fsfreeze --unfreeze "$1.mount/"' EXIT
		cp --sparse=always "$1" "$2"; echo "$2" >>taken`, request.SourceVolumeId, request.Name)
	return &csi.CreateSnapshotResponse{Snapshot: &csi.Snapshot{
		SnapshotId:     request.Name,
		SourceVolumeId: request.SourceVolumeId,
		SizeBytes:      size(request.Name),
		CreationTime:   timestamppb.Now(),
		ReadyToUse:     true,
	}}, err
}

func (d *driver) DeleteSnapshot(_ context.Context, request *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	return &csi.DeleteSnapshotResponse{}, d.run(`rm -f "$1"`, request.SnapshotId)
}

func (d *driver) NodeGetInfo(context.Context, *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	return &csi.NodeGetInfoResponse{NodeId: "only"}, nil
}

func (d *driver) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	return &csi.NodeGetCapabilitiesResponse{}, nil
}

func (d *driver) NodePublishVolume(_ context.Context, request *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	script := `mkdir -p "$2"; mountpoint -q "$2" || mount -o loop "$1" "$2"; ln -sfn "$2" "$1.mount"`
	return &csi.NodePublishVolumeResponse{}, d.run(script, request.VolumeId, request.TargetPath)
}

func (d *driver) NodeUnpublishVolume(_ context.Context, request *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	script := `! mountpoint -q "$1" || umount "$1"; test ! -e "$1" || rmdir "$1"`
	return &csi.NodeUnpublishVolumeResponse{}, d.run(script, request.TargetPath)
}
