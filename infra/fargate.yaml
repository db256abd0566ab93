AWSTemplateFormatVersion: "2010-09-09"
Description: A msgflow worker on Fargate that scales on its queue's backlog.

Parameters:
  Image: {Type: String, Description: "An image in this account's ECR, as repository:tag, with msgflow and the app."}
  App: {Type: String, Description: "MOD:APP, as in examples.shop.apps:warehouse."}
  Prefix: {Type: String, Default: "", Description: The Prefix of the app's stack.}
  PolicyArn: {Type: String, Description: The output ArnPolicyApp... of the app's stack.}
  QueueName: {Type: String, Description: The output NameQueue... of the app's stack.}
  Subnets: {Type: "List<AWS::EC2::Subnet::Id>", Description: Private subnets with a route to AWS's endpoints.}
  SecurityGroup: {Type: "AWS::EC2::SecurityGroup::Id"}
  MaxTasks: {Type: Number, Default: 10}
  Backlog: {Type: Number, Default: 1000, Description: Add tasks while more messages than this wait.}
  Idle: {Type: Number, Default: 10, Description: Remove tasks while fewer messages than this wait.}

Resources:
  Cluster:
    Type: AWS::ECS::Cluster

  Logs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 30}

  TaskRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [!Ref PolicyArn]

  # ECS itself uses this role, to pull the image and write the log.
  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [!Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonECSTaskExecutionRolePolicy"]

  Task:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      Cpu: "512"
      Memory: "1024"
      TaskRoleArn: !GetAtt TaskRole.Arn
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      ContainerDefinitions:
        - Name: worker
          Image: !Sub "${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/${Image}"
          Command: [msgflow, run, !Ref App]
          StopTimeout: 30  # The worker's grace period is 25 seconds.
          Environment: [{Name: MSGFLOW_PREFIX, Value: !Ref Prefix}]
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref "AWS::Region", awslogs-stream-prefix: worker}

  Service:
    Type: AWS::ECS::Service
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref Task
      LaunchType: FARGATE
      DeploymentConfiguration: {DeploymentCircuitBreaker: {Enable: true, Rollback: true}}
      NetworkConfiguration: {AwsvpcConfiguration: {Subnets: !Ref Subnets, SecurityGroups: [!Ref SecurityGroup]}}

  Tasks:
    Type: AWS::ApplicationAutoScaling::ScalableTarget
    Properties:
      ServiceNamespace: ecs
      ScalableDimension: ecs:service:DesiredCount
      ResourceId: !Sub "service/${Cluster}/${Service.Name}"
      MinCapacity: 1  # Held messages are not in the queue, and need a worker to sweep them.
      MaxCapacity: !Ref MaxTasks

  Grow:
    Type: AWS::ApplicationAutoScaling::ScalingPolicy
    Properties:
      PolicyName: grow
      PolicyType: StepScaling
      ScalingTargetId: !Ref Tasks
      StepScalingPolicyConfiguration:
        AdjustmentType: PercentChangeInCapacity
        Cooldown: 120
        StepAdjustments: [{MetricIntervalLowerBound: 0, ScalingAdjustment: 100}]

  Shrink:
    Type: AWS::ApplicationAutoScaling::ScalingPolicy
    Properties:
      PolicyName: shrink
      PolicyType: StepScaling
      ScalingTargetId: !Ref Tasks
      StepScalingPolicyConfiguration:
        AdjustmentType: ChangeInCapacity
        Cooldown: 300
        StepAdjustments: [{MetricIntervalUpperBound: 0, ScalingAdjustment: -1}]

  Behind:
    Type: AWS::CloudWatch::Alarm
    Properties:
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !Ref QueueName}]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref Backlog
      AlarmActions: [!Ref Grow]

  CaughtUp:
    Type: AWS::CloudWatch::Alarm
    Properties:
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !Ref QueueName}]
      Statistic: Maximum
      Period: 60
      EvaluationPeriods: 10
      ComparisonOperator: LessThanThreshold
      Threshold: !Ref Idle
      AlarmActions: [!Ref Shrink]
