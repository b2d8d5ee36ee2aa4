/* A CUDA graph is only a count of its nodes, so its copies and memsets do not happen. */
#include "mock.h"

static CUresult add_node(CUgraphNode *node, CUgraph graph, long kernels) {
  ADD("graph nodes added", 1);
  if (node) *node = malloc(1); /* XLA tells nodes apart by their handles. */
  graph->nodes++;
  graph->kernels += kernels;
  return CUDA_SUCCESS;
}

/* The default streams are small integers, not pointers. */
static bool is_capturing(CUstream stream) { return stream > CU_STREAM_PER_THREAD && stream->capture; }

/* Returns whether the stream is being captured, in which case the work has become a node. */
bool capture_node(CUstream stream, int kernels) {
  if (!is_capturing(stream)) return false;
  add_node(NULL, stream->capture, kernels);
  return true;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  COUNT_CALL();
  *graph = NEW(struct CUgraph_st);
  return CUDA_SUCCESS;
}

CUresult cuGraphAddEmptyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                             size_t count) {
  return add_node(node, graph, 0);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_MEMCPY3D *parameters, CUcontext context) {
  return add_node(node, graph, 0);
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS *parameters, CUcontext context) {
  return add_node(node, graph, 0);
}

CUresult cuGraphAddChildGraphNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                                  size_t count, CUgraph child) {
  return add_node(node, graph, child->kernels);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *launch) {
  add_node(node, graph, 1);
  return check_launch("node", launch);
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
  switch (parameters->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      /* The two versions of a kernel's parameters have the same fields. */
      return cuGraphAddKernelNode(node, graph, dependencies, count, (void *)&parameters->kernel);
    case CU_GRAPH_NODE_TYPE_GRAPH:
      return add_node(node, graph, parameters->graph.graph->kernels);
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: {
      CUgraph *branches = calloc(parameters->conditional.size, sizeof(CUgraph));
      for (unsigned i = 0; i < parameters->conditional.size; i++) cuGraphCreate(&branches[i], 0);
      parameters->conditional.phGraph_out = branches;
      return add_node(node, graph, 0);
    }
    default:
      return add_node(node, graph, 0);
  }
}

CUresult cuGraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                        CUgraphNodeParams *parameters) {
  return cuGraphAddNode_v2(node, graph, dependencies, NULL, count, parameters);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch) {
  ADD("graph nodes updated", 1);
  return check_launch("update", launch);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMCPY3D *parameters, CUcontext context) {
  ADD("graph nodes updated", 1);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS *parameters, CUcontext context) {
  ADD("graph nodes updated", 1);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child) {
  ADD("graph nodes updated", 1);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  /* Nodes are not kept, and any handle but NULL will do. */
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = (CUgraphNode)graph;
  *count = graph->nodes;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  return cuGraphGetNodes(graph, nodes, count);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  COUNT_CALL();
  *executable = (CUgraphExec)graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  CUgraph graph = (CUgraph)executable;
  ADD("graphs launched", 1);
  ADD("kernels launched in graphs", graph->kernels);
  trace("graph card=%d nodes=%ld kernels=%ld\n", current_card(), graph->nodes, graph->kernels);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  COUNT_CALL();
  return cuGraphCreate(&stream->capture, 0);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *dependencies,
                                     const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode) {
  COUNT_CALL();
  stream->capture = graph;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  *graph = stream->capture;
  stream->capture = NULL;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
