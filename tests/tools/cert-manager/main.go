// Starts one of cert-manager's three programs, named by the first argument.
//
// Upstream keeps their main packages in modules that it does not publish. This module's path lets it
// import the same internal packages as they do. Of the issuers, it has only those that need no network.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/cert-manager/cert-manager/internal/webhook"
	"github.com/cert-manager/cert-manager/pkg/controller"
	"github.com/cert-manager/cert-manager/pkg/controller/cainjector"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/approver"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/ca"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificaterequests/selfsigned"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/issuing"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/keymanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/readiness"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/requestmanager"
	_ "github.com/cert-manager/cert-manager/pkg/controller/certificates/trigger"
	_ "github.com/cert-manager/cert-manager/pkg/controller/issuers"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/ca"
	_ "github.com/cert-manager/cert-manager/pkg/issuer/selfsigned"
	"github.com/cert-manager/cert-manager/pkg/webhook/options"
	"github.com/spf13/pflag"
	"k8s.io/klog/v2"
	runtime "sigs.k8s.io/controller-runtime"
)

func main() {
	runtime.SetLogger(klog.Background())
	programs := map[string]func(context.Context) error{"controller": control, "webhook": admit, "cainjector": inject}
	if err := programs[os.Args[1]](runtime.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}

func control(ctx context.Context) error {
	settings := controller.ContextOptions{KubernetesAPIQPS: 20, KubernetesAPIBurst: 50}
	settings.CertificateRequestMinimumBackoffDuration = time.Minute
	settings.CertificateRequestMaximumBackoffDuration = time.Hour
	factory, err := controller.NewContextFactory(ctx, settings)
	if err != nil {
		return err
	}
	ended := make(chan error)
	for name, construct := range controller.Known() {
		loop, err := construct(factory)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		go func() { ended <- loop.Run(2, ctx) }()
	}
	shared, err := factory.Build()
	if err != nil {
		return err
	}
	shared.SharedInformerFactory.Start(ctx.Done())
	shared.KubeSharedInformerFactory.Start(ctx.Done())
	return <-ended
}

func admit(ctx context.Context) error {
	settings, err := options.NewWebhookConfiguration()
	if err != nil {
		return err
	}
	flags := pflag.NewFlagSet("webhook", pflag.ExitOnError)
	options.AddConfigFlags(flags, settings)
	if err := flags.Parse(os.Args[2:]); err != nil {
		return err
	}
	server, err := webhook.NewCertManagerWebhookServer(klog.Background(), *settings)
	if err != nil {
		return err
	}
	return server.Run(ctx)
}

func inject(ctx context.Context) error {
	config := runtime.GetConfigOrDie()
	config.UserAgent = "cainjector" // It takes its field manager from this.
	manager, err := runtime.NewManager(config, runtime.Options{})
	if err != nil {
		return err
	}
	kinds := map[string]bool{
		cainjector.MutatingWebhookConfigurationName:   true,
		cainjector.ValidatingWebhookConfigurationName: true,
	}
	if err := cainjector.RegisterAllInjectors(ctx, manager, cainjector.SetupOptions{EnabledReconcilersFor: kinds}); err != nil {
		return err
	}
	return manager.Start(ctx)
}
